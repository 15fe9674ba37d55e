// The positions of each row's `count` smallest keys, in order. Of equal keys, the earlier comes first.

// For short rows: a key's place is the number of keys that come before it.
template <int THREADS, class K>
TW_INLINE void tw_sort_by_counting(int64_t rows, int length, int count, const K *keys, int64_t keys_row,
                                   int64_t keys_step, int64_t *out, int64_t out_row, int64_t out_step) {
  for (int64_t item = tw_thread(); item < rows * length; item += THREADS) {
    const int64_t row = tw_quotient(item, length);
    const int own = item - row * length;
    const K *line = keys + row * keys_row, key = line[own * keys_step];
    int place = 0;
    TW_UNROLL_ROWS for (int at = 0; at < length; at++) {
      const K other = line[at * keys_step];
      place += other < key || (other == key && at < own);
    }
    if (place < count) out[row * out_row + place * out_step] = own;
  }
}

// A bitonic network in which every exchange puts the smaller first, so that missing items can count as large.
template <int THREADS, class K> TW_INLINE void tw_sort_items(K *keys, int64_t *positions, int64_t count) {
  for (int64_t half = 1; half < count; half *= 2) {
    for (int64_t distance = half; distance; distance /= 2) {
      for (int64_t pair = tw_thread();; pair += THREADS) {
        const int64_t low = 2 * pair - (pair & (distance - 1));
        const int64_t high = distance == half ? low ^ (2 * half - 1) : low + distance;
        if (low >= count) break;
        if (high >= count) continue;
        const K a = keys[low], b = keys[high];
        if (a < b) continue;
        const int64_t of_a = positions[low], of_b = positions[high];
        if (a > b || of_a > of_b)
          keys[low] = b, keys[high] = a, positions[low] = of_b, positions[high] = of_a;
      }
      tw_barrier();
    }
  }
}

// Keys that beat the worst of the best so far gather in `scratch`, which is sorted and cut back as it fills.
// It has 16 bytes for a counter, and then holds either the whole row or at least twice `count` items.
template <int THREADS, class K>
TW_INLINE void tw_sort(int64_t rows, int64_t length, int64_t count, const K *keys, int64_t keys_row,
                       int64_t keys_step, int64_t *out, int64_t out_row, int64_t out_step, uint8_t *scratch,
                       int64_t scratch_bytes) {
  const int64_t capacity = (scratch_bytes - 16) / (int64_t)(8 + sizeof(K));
  uint64_t *const counter = (uint64_t *)scratch;
  int64_t *const positions = (int64_t *)(scratch + 16);
  K *const kept = (K *)(positions + capacity);
  for (int64_t row = 0; row < rows && count > 0; row++) {
    const K *line = keys + row * keys_row;
    int64_t filled = tw_min(length, capacity), start = filled;
    TW_UNROLL_SOME for (int64_t at = tw_thread(); at < filled; at += THREADS)
      kept[at] = line[at * keys_step], positions[at] = at;
    tw_barrier();
    for (;;) {
      tw_sort_items<THREADS>(kept, positions, filled);
      if (start == length) break;
      const K worst = kept[count - 1];
      if (tw_thread() == 0) *counter = count;
      for (filled = count; start < length && 2 * filled <= capacity + count;) {
        const int64_t end = tw_min(start + capacity - filled, length);
        tw_barrier();
        for (int64_t first = start + tw_thread(); first < end; first += 8 * THREADS) {
          K loaded[8];
          TW_UNROLL for (int at = 0; at < 8; at++)
            loaded[at] = first + at * THREADS < end ? line[(first + at * THREADS) * keys_step] : worst;
          TW_UNROLL for (int at = 0; at < 8; at++) {
            if (loaded[at] >= worst) continue;
            const uint64_t place = tw_atomic_add(counter, (uint64_t)1);
            kept[place] = loaded[at], positions[place] = first + at * THREADS;
          }
        }
        tw_barrier();
        filled = *(volatile uint64_t *)counter, start = end;
      }
      tw_barrier();
    }
    for (int64_t at = tw_thread(); at < count; at += THREADS)
      out[row * out_row + at * out_step] = positions[at];
    tw_barrier();
  }
}
