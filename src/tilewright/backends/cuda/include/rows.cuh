// Starts to copy the aligned pieces that hold `count` elements, and returns where the first of those will be.
template <int THREADS, class E> TW_INLINE const E *tw_start_row(E *scratch, const E *from, int count) {
  constexpr int EACH = 16 / sizeof(E);
  const int early = (uint64_t)from % 16 / sizeof(E);
  TW_UNROLL_SOME for (int at = tw_thread() * EACH; at < early + count; at += THREADS * EACH)
    tw_start_copy<16>(scratch + at, from - early + at);
  return scratch + early;
}
