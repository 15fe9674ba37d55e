// Running sums or products along rows. GROUP threads share a row: one, a warp or the block.

// Floats are carried in double, so that a long row stays accurate, and integers unsigned, so that they wrap.
template <class E> struct tw_carried { typedef uint64_t type; };
template <> struct tw_carried<int32_t> { typedef uint32_t type; };
template <> struct tw_carried<uint32_t> { typedef uint32_t type; };
template <> struct tw_carried<float> { typedef double type; };
template <> struct tw_carried<double> { typedef double type; };

// A block needs `scratch` for the total of each of its warps.
template <int THREADS, int GROUP, bool MULTIPLIES, class E>
TW_INLINE void tw_scan(int64_t rows, int64_t length, const E *x, int64_t x_row, int64_t x_step, E *out,
                       int64_t out_row, int64_t out_step, uint8_t *scratch = nullptr) {
  typedef typename tw_carried<E>::type C;
  constexpr int RUN = 8;
  // Adding a negative zero changes nothing, not even another zero.
  const C identity = MULTIPLIES ? C(1) : -C(0);
  const auto combine = [](C a, C b) { return MULTIPLIES ? a * b : a + b; };
  const int member = tw_thread() % GROUP;
  for (int64_t row = tw_thread() / GROUP; row < rows; row += THREADS / GROUP) {
    C carry = identity;
    for (int64_t start = 0; start < length; start += GROUP * RUN) {
      const int64_t first = start + member * RUN;
      C run[RUN], total = identity, before = identity;
      TW_UNROLL for (int at = 0; at < RUN; at++) {
        if (first + at < length) total = combine(total, x[row * x_row + (first + at) * x_step]);
        run[at] = total;
      }
      // At each distance, `total` covers twice as many threads, and `before` those of them that come earlier.
      TW_UNROLL for (int distance = 1; distance < (GROUP < 32 ? GROUP : 32); distance *= 2) {
        const C other = tw_exchange(total, distance);
        if (member & distance) before = combine(other, before);
        total = combine(total, other);
      }
      C base = carry;
      if constexpr (GROUP > 32) {
        C *totals = (C *)scratch;
        if (member % 32 == 0) totals[member / 32] = total;
        tw_barrier();
        TW_UNROLL for (int warp = 0; warp < GROUP / 32; warp++) {
          if (warp == member / 32) base = carry;
          carry = combine(carry, totals[warp]);
        }
        tw_barrier();
      } else {
        carry = combine(carry, total);
      }
      base = combine(base, before);
      TW_UNROLL for (int at = 0; at < RUN; at++)
        if (first + at < length) out[row * out_row + (first + at) * out_step] = E(combine(base, run[at]));
    }
  }
}
