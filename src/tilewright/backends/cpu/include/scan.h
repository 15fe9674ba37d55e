// Running sums and products. A template over the element TW_E and the type TW_CARRY that they run in.
// Every path combines a row's elements one by one, so all give the same bits.

#define TW_SCAN_ROWS 4
#define TW_SCAN_COLUMNS 1024

// Takes `count` rows at once, to hide the latency of each one's chain.
TW_INLINE void TW_OWN(tw_scan_along)(const int count, int64_t n, const TW_E *x, int64_t x_row, int64_t x_step,
                                     TW_E *out, int64_t out_row, int64_t out_step, const int multiplies) {
  TW_CARRY carry[TW_SCAN_ROWS];
  TW_UNROLL_SOME for (int r = 0; r < count; r++) carry[r] = out[r * out_row] = x[r * x_row];
  for (int64_t l = 1; l < n; l++) {
    TW_E next[TW_SCAN_ROWS];
    TW_UNROLL_SOME for (int r = 0; r < count; r++) next[r] = x[r * x_row + l * x_step];
    TW_UNROLL_SOME for (int r = 0; r < count; r++) {
      carry[r] = multiplies ? carry[r] * next[r] : carry[r] + next[r];
      out[r * out_row + l * out_step] = (TW_E)carry[r];
    }
  }
}

// For at most TW_SCAN_COLUMNS rows that lie side by side, in whole vectors.
TW_INLINE void TW_OWN(tw_scan_across)(int64_t rows, int64_t n, const TW_E *x, int64_t x_step, TW_E *out,
                                      int64_t out_row, int64_t out_step, int multiplies) {
  TW_CARRIED(tw) carries[TW_SCAN_COLUMNS / TW_LANES];
  for (int64_t l = 0; l < n; l++, x += x_step, out += out_step)
    for (int64_t r = 0; r < rows; r += TW_LANES) {
      TW_CARRIED(tw) *carry = carries + r / TW_LANES, next = TW_WIDEN(TW_OWN(tw_load)(x + r, TW_ALL));
      if (l) next = multiplies ? TW_CARRIED(tw_multiply)(*carry, next) : TW_CARRIED(tw_add)(*carry, next);
      *carry = next;
      if (out_row == 1) TW_OWN(tw_store)(out + r, TW_NARROW(next), TW_ALL);
      else TW_OWN(tw_store_strided)(out + r * out_row, out_row, TW_NARROW(next), TW_ALL);
    }
}

TW_OUTLINE void TW_OWN(tw_scan)(int64_t rows, int64_t n, const TW_E *x, int64_t x_row, int64_t x_step,
                                TW_E *out, int64_t out_row, int64_t out_step, int multiplies) {
  for (int64_t count; rows > 0 && n > 0; rows -= count, x += count * x_row, out += count * out_row) {
#define TW_ALONG(rows, multiplies) \
  TW_OWN(tw_scan_along)(count = rows, n, x, x_row, x_step, out, out_row, out_step, multiplies)
    if (x_row == 1 && rows >= TW_LANES) {
      count = tw_min(rows - rows % TW_LANES, TW_SCAN_COLUMNS);
      TW_OWN(tw_scan_across)(count, n, x, x_step, out, out_row, out_step, multiplies);
    } else if (rows >= TW_SCAN_ROWS) {
      multiplies ? TW_ALONG(TW_SCAN_ROWS, 1) : TW_ALONG(TW_SCAN_ROWS, 0);
    } else {
      multiplies ? TW_ALONG(1, 1) : TW_ALONG(1, 0);
    }
#undef TW_ALONG
  }
}
