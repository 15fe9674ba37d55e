// Copies of an operand in the accumulator's type. Part of matmul_operand.h.

#define TW_READ(p, stride, lanes) ((TW_V)TW_WIDEN(TW_LOAD((const void *)(p), stride, lanes)))

// Element (r, j) goes to `to[r * to_row + j / TW_PANEL * to_panel + j % TW_PANEL]`. Zeros fill the last
// panel, and rows may be written up to the next multiple of TW_WIDTH.
TW_OUTLINE void TW_OWN(tw_pack)(int64_t rows, int64_t columns, const TW_E *from, int64_t row, int64_t step,
                                TW_A *to, int64_t to_row, int64_t to_panel) {
  if (row != 1 || step == 1 || rows < TW_WIDTH) {
    for (int64_t r = 0; r < rows; r++, from += row, to += to_row) {
      TW_A *panel = to;
      int64_t j = 0;
      for (; step == 1 && j + TW_PANEL <= columns; j += TW_PANEL, panel += to_panel) {
        TW_PREFETCH(from + 4 * row + j, TW_PANEL * (int)sizeof(TW_E));
        TW_UNROLLED for (int at = 0; at < TW_PANEL; at += TW_WIDTH)
          TW_AT(panel + at) = TW_READ(from + j + at, 1, TW_EVERY);
      }
      for (; j < columns; j += TW_PANEL, panel += to_panel)
        _Pragma("GCC unroll 1") for (int at = 0; at < TW_PANEL; at += TW_WIDTH) {
          const tw_lanes lanes = TW_SOME(columns - j - at);
          TW_AT(panel + at) =
              step == 1 ? TW_READ(from + j + at, 1, lanes) : TW_READ(from + (j + at) * step, step, lanes);
        }
    }
    return;
  }
  for (int64_t j = 0; j < tw_round_up(columns, TW_PANEL); j += TW_WIDTH) {
    TW_A *place = to + tw_quotient(j, TW_PANEL) * to_panel + tw_rest(j, TW_PANEL);
    for (int64_t r = 0; r < rows; r += TW_WIDTH) {
      TW_V square[TW_WIDTH], edge[TW_WIDTH];
      const TW_E *corner = from + j * step + r;
      if (TW_LIKELY(j + TW_WIDTH <= columns && r + TW_WIDTH <= rows)) {
        TW_UNROLLED for (int i = 0; i < TW_WIDTH; i++) {
          square[i] = TW_READ(corner + i * step, 1, TW_EVERY);
          __builtin_prefetch(corner + (i + TW_WIDTH) * step, 0, 2);
        }
      } else {
        for (int i = 0; i < TW_WIDTH; i++)
          edge[i] = TW_READ(corner + i * step, 1, j + i < columns ? TW_SOME(rows - r) : 0);
        TW_UNROLLED for (int i = 0; i < TW_WIDTH; i++) square[i] = edge[i];
      }
      TW_SUMS(tw_transpose)(square);
      TW_UNROLLED for (int i = 0; i < TW_WIDTH; i++, place += to_row) TW_AT(place) = square[i];
    }
  }
}
