// Transposes a matrix, in squares whose rows have 16 bytes, since every processor zips two of those in one
// instruction. A template over the element TW_E, of which such a row holds TW_SIDE.

TW_OUTLINE void TW_OWN(tw_transposed_copy)(int64_t rows, int64_t columns, const void *source, int64_t from_pitch,
                                           void *target, int64_t to_pitch) {
  enum { ROWS_AHEAD = 16, LINE = 64 / sizeof(TW_E) };
  typedef TW_E __attribute__((may_alias)) element;
  typedef TW_VECTOR(TW_E, TW_SIDE) row;
  typedef row __attribute__((aligned(1), may_alias)) unaligned_row;
  const element *from = source;
  element *to = target;
  const int64_t height = rows - rows % TW_SIDE, width = columns - columns % TW_SIDE;
  for (int64_t i = 0; i < height; i += TW_SIDE)
    for (int64_t j = 0; j < width; j += TW_SIDE) {
      row square[TW_SIDE], zipped[TW_SIDE];
      const element *corner = from + i * from_pitch + j;
      if (j % LINE == 0)
        TW_UNROLL_LANES for (int r = 0; r < TW_SIDE; r++) TW_PREFETCH(corner + (r + ROWS_AHEAD) * from_pitch, 64);
      TW_UNROLL_LANES for (int r = 0; r < TW_SIDE; r++) square[r] = *(const unaligned_row *)(corner + r * from_pitch);
      TW_UNROLL_SOME for (int round = 0; round < __builtin_ctz(TW_SIDE); round++) {
        TW_UNROLL_LANES for (int r = 0; r < TW_SIDE / 2; r++) {
          zipped[2 * r] = TW_SHUFFLE(square[r], square[r + TW_SIDE / 2], TW_EACH_OF_SIDE(TW_LANE_ZIP_LOW, TW_SIDE));
          zipped[2 * r + 1] = TW_SHUFFLE(square[r], square[r + TW_SIDE / 2], TW_EACH_OF_SIDE(TW_LANE_ZIP_HIGH, TW_SIDE));
        }
        TW_UNROLL_LANES for (int r = 0; r < TW_SIDE; r++) square[r] = zipped[r];
      }
      TW_UNROLL_LANES for (int r = 0; r < TW_SIDE; r++) *(unaligned_row *)(to + (j + r) * to_pitch + i) = square[r];
    }
  for (int64_t i = width < columns ? 0 : height; i < rows; i++)
    for (int64_t j = i < height ? width : 0; j < columns; j++) to[j * to_pitch + i] = from[i * from_pitch + j];
}
