// Matmuls with so few rows that packing b would cost more than using it. They read b once, where it lies,
// and take a stride for the columns of c so that they also serve a transposed matmul. Part of
// matmul_operand.h.

// Totals are delivered this many columns at a time.
#define TW_DOT_COLUMNS 96
#define TW_DOT_AHEAD (512 / (int)sizeof(TW_E))

// The dot products of `height` packed rows, of which m count, with `width` columns that are `apart`. Those
// from n on do not count.
TW_INLINE void TW_OWN(tw_dot_block)(const int height, const int width, int64_t m, int64_t n, int64_t k,
                                    const TW_A *a, int64_t a_row, const TW_E *b, int64_t b_step, int64_t apart,
                                    int64_t ahead, int slower, TW_A *totals) {
  TW_V sums[4][4] = {{{0}}}, right[4];
  const TW_A *rows[4];
  const TW_E *columns[4];
  TW_UNROLLED for (int i = 0; i < height; i++) rows[i] = a + tw_min(i, m - 1) * a_row;
  TW_UNROLLED for (int j = 0; j < width; j++) columns[j] = b + tw_min(j * apart, n - 1) * b_step;
  for (int64_t l = 0; l < k; l += TW_WIDTH) {
    TW_UNROLLED for (int j = 0; j < width; j++) {
      TW_V loaded = TW_READ(columns[j] + l, 1, TW_EVERY);
      TW_HOLD(loaded);
      right[j] = loaded;
      __builtin_prefetch(columns[j] + ahead + (l >> slower), 0, 2);
    }
    TW_UNROLLED for (int i = 0; i < height; i++) {
      TW_V left = TW_AT(rows[i] + l);
      TW_HOLD(left);
      TW_UNROLLED for (int j = 0; j < width; j++) sums[i][j] = TW_ADD_PRODUCT(left, right[j], sums[i][j]);
    }
  }
  TW_UNROLLED for (int i = 0; i < height; i++)
    TW_UNROLLED for (int j = 0; j < width; j++)
      totals[i * TW_DOT_COLUMNS + j * apart] =
          TW_SUMS(tw_totals)(sums[i] + j / TW_GROUP * TW_GROUP)[j % TW_GROUP];
}

// For a b whose columns are contiguous, and a k that is a multiple of TW_WIDTH. The columns of a block are far
// apart, so that each goes on where one of the last block ended: memory serves a few long streams half as fast
// again as many of a kilobyte.
TW_OUTLINE void TW_OWN(tw_matmul_of_dots)(int64_t m, int64_t n, int64_t k, const TW_E *a, int64_t a_row,
                                           int64_t a_step, const TW_E *b, int64_t b_step, TW_A *c,
                                           int64_t c_row, int64_t c_step, int accumulate, TW_A *scratch) {
  const int passes = (m + 3) / 4;
  for (int64_t l = 0; l < k; l += TW_DOT_DEPTH, accumulate = 1) {
    const int64_t depth = tw_min(k - l, TW_DOT_DEPTH), pitch = tw_round_up(depth, TW_PANEL) + TW_LINE;
    const int64_t ahead = depth == b_step || depth > 4 * TW_DOT_AHEAD ? TW_DOT_AHEAD : b_step;
    const int64_t share = depth / passes;
    TW_OWN(tw_pack)(m, depth, a + l * a_step, a_row, a_step, scratch, pitch, TW_PANEL);
    for (int64_t first = 0; first < n; first += TW_DOT_COLUMNS) {
      const int64_t columns = tw_min(n - first, TW_DOT_COLUMNS);
      const int64_t apart = m <= 2 ? (columns + 3) / 4 : (columns + 2) / 3;
      TW_A totals[TW_THIN * TW_DOT_COLUMNS];
      for (int64_t j = 0; j < apart; j++) {
#define TW_BLOCK(height, width, i, ahead, slower)                                                       \
  TW_OWN(tw_dot_block)(height, width, m - i, columns - j, depth, scratch + i * pitch, pitch,               \
                       b + (first + j) * b_step + l, b_step, apart, ahead, slower,                      \
                       totals + i * TW_DOT_COLUMNS + j)
        if (m == 1) TW_BLOCK(1, 4, 0, ahead, 0);
        else if (m == 2) TW_BLOCK(2, 4, 0, ahead, 0);
        // Where the rows take several passes, each prefetches its share of the next columns.
        else for (int64_t i = 0; i < m; i += 4) TW_BLOCK(4, 3, i, b_step + i / 4 * share, passes / 2);
#undef TW_BLOCK
      }
      TW_SUMS(tw_deliver)(m, columns, totals, TW_DOT_COLUMNS, c + first * c_step, c_row, c_step, accumulate);
    }
  }
}

// For a b whose rows are contiguous, an n that is a multiple of 2 * TW_WIDTH, and a k that is one of 4.
TW_OUTLINE void TW_OWN(tw_matmul_of_rows)(int64_t m, int64_t n, int64_t k, const TW_E *a, int64_t a_row,
                                           int64_t a_step, const TW_E *b, int64_t b_row, TW_A *c,
                                           int64_t c_row, int64_t c_step, int accumulate, TW_A *scratch) {
  const int64_t pitch = tw_round_up(tw_min(k, TW_DEPTH), TW_PANEL);
  const int64_t most = TW_THIN_SUMS / m / TW_PANEL * TW_PANEL;
  TW_A *sums = scratch + TW_THIN * pitch;
  for (int64_t first = 0; first < n; first += most)
    for (int64_t top = 0; top < k; top += TW_DEPTH) {
      const int64_t depth = tw_min(k - top, TW_DEPTH), width = tw_min(n - first, most);
      const int64_t sums_row = width + TW_LINE;
      TW_OWN(tw_pack)(m, depth, a + top * a_step, a_row, a_step, scratch, pitch, TW_PANEL);
      __builtin_memset(sums, 0, m * sums_row * sizeof(TW_A));
      for (int64_t l = 0; l < depth; l += 4)
        for (int64_t j = 0; j < width; j += 2 * TW_WIDTH) {
          const TW_E *corner = b + (top + l) * b_row + first + j;
          TW_V right[4][2];
          TW_UNROLLED for (int r = 0; r < 4; r++) {
            right[r][0] = TW_READ(corner + r * b_row, 1, TW_EVERY);
            right[r][1] = TW_READ(corner + r * b_row + TW_WIDTH, 1, TW_EVERY);
            __builtin_prefetch(corner + (r + 4) * b_row, 0, 2);
          }
          for (int64_t i = 0; i < m; i++) {
            TW_A *place = sums + i * sums_row + j;
            TW_V low = TW_AT(place), high = TW_AT(place + TW_WIDTH);
            TW_UNROLLED for (int r = 0; r < 4; r++) {
              const TW_V left = TW_SPREAD(scratch[i * pitch + l + r]);
              low = TW_ADD_PRODUCT(left, right[r][0], low);
              high = TW_ADD_PRODUCT(left, right[r][1], high);
            }
            TW_AT(place) = low, TW_AT(place + TW_WIDTH) = high;
          }
        }
      TW_SUMS(tw_deliver)(m, width, sums, sums_row, c + first * c_step, c_row, c_step, accumulate || top);
    }
}
