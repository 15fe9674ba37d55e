"""What a kernel can do with tensors."""
