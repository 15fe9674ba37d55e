// Copies rows, in order. Positions count elements; outside its limit a read gives zero and a write is dropped.

TW_OUTLINE void tw_copy_rows(int64_t rows, int64_t length, int64_t size, void *target, int64_t to, int64_t to_pitch,
                             int64_t to_limit, const void *source, int64_t from, int64_t from_pitch,
                             int64_t from_limit) {
  for (; rows > 0; rows--, to += to_pitch, from += from_pitch) {
    const int64_t first = tw_max(-to, 0), last = tw_min(length + to, to_limit) - to;
    const int64_t start = tw_max(-from, first), stop = tw_min(tw_min(length + from, from_limit) - from, last);
    if (first < last && (first < start || stop < last))
      __builtin_memset((char *)target + (to + first) * size, 0, (last - first) * size);
    if (start < stop)
      __builtin_memmove((char *)target + (to + start) * size, (const char *)source + (from + start) * size,
                        (stop - start) * size);
  }
}
