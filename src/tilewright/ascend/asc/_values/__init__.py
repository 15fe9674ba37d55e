"""What a kernel's variables hold: numbers, arrays, structs and tensors."""
