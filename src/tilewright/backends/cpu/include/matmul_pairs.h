// Halves the depth of packed integers that fit 16 bits, in place, by putting two of them in each word.

TW_OUTLINE void tw_pair_rows(int64_t depth, int64_t width, int32_t *panels, int64_t panel) {
  for (int64_t j = 0; j < width; j += TW_BLOCK_VECTORS * TW_LANES, panels += panel) {
    tw_u32(*rows)[TW_BLOCK_VECTORS] = (void *)panels;
    for (int64_t l = 0; l < depth; l += 2)
      TW_UNROLLED for (int at = 0; at < TW_BLOCK_VECTORS; at++)
        rows[l / 2][at] = (rows[l][at] & 0xffff) | rows[tw_min(l + 1, depth - 1)][at] << 16;
  }
}

// An odd depth ends on a zero of the padding, which cancels the row that `tw_pair_rows` repeats.
TW_OUTLINE void tw_pair_columns(int64_t height, int64_t depth, int32_t *rows, int64_t pitch) {
  for (int64_t i = 0; i < height; i++, rows += pitch)
    for (int64_t l = 0; l < depth; l += TW_LANES)
      tw_store_b16((uint16_t *)rows + l, tw_i32_to_i16(tw_load_i32(rows + l, TW_ALL)), TW_ALL);
}
