// Checks many tensors against one that has been checked already.

static inline int tw_same_layout(const tw_tensor *a, const tw_tensor *b) {
  for (int axis = 0; axis < a->rank; axis++) {
    if (a->shape[axis] != b->shape[axis]) return 0;
    if (a->shape[axis] == 1) continue;
    if (a->strides && b->strides ? a->strides[axis] != b->strides[axis] : tw_stride(a, axis) != tw_stride(b, axis))
      return 0;
  }
  return 1;
}

// Tensors with the `wide` alignment have variants of their own.
__attribute__((noinline)) static int tw_all_alike(const tw_tensor *first, const tw_any *args, const int *numbers,
                                                  int count, int device_type, int device_id, int alignment,
                                                  int wide) {
  for (int i = 0; i < count; i++) {
    const tw_tensor *t = tw_as_tensor(&args[numbers[i]]);
    if (!tw_matches(t, first->dtype_code, first->dtype_bits, first->rank, device_type, device_id)) return 0;
    if (!tw_same_layout(first, t) || !tw_aligned(t, alignment) || (alignment < wide && tw_aligned(t, wide)))
      return 0;
  }
  return 1;
}

__attribute__((noinline)) static void *tw_address(const tw_any *argument) {
  return tw_data(tw_as_tensor(argument));
}
