// The operands of a matmul. An operand's side is the rows of a, or the columns of b. In fragments,
// `sums[step][n]` has the row `Slabs::row(step)`, and the columns `8 * n + 2 * (thread % 4)` and the next.

// A layout's distances in rows: between the slabs of two warps, and between two slabs of one warp.
template <int WARP_ROWS, int SLAB_ROWS> struct tw_slabs {
  TW_INLINE int first_row(int slab) { return slab * SLAB_ROWS + tw_thread() / 32 * WARP_ROWS; }
  TW_INLINE int row(int step) { return first_row(step / 2) + step % 2 * 8 + tw_thread() % 32 / 4; }
};

// An operand in shared memory, padded with zeros. Lines are PITCH apart. Either they end in 16 unused bytes, or
// within each SWIZZLE bytes the number of each piece of 16 bytes is XORed with bits of the number of its line.
template <class E, int SIDE, int K, int PITCH, bool ALONG_K, int SWIZZLE> struct tw_staged {
  static constexpr int SIZE = sizeof(E), STEP = 32 / SIZE, STEPS = K / STEP, PIECE = STEP / 2;
  static constexpr bool IS_SWIZZLED = SWIZZLE > 0;
  static constexpr int LENGTH = PITCH / STEP * STEP, SPAN = IS_SWIZZLED ? SWIZZLE / SIZE : PIECE;
  static constexpr int SLOT = (ALONG_K ? SIDE : K) * PITCH;
  E *data;
  uint32_t slot;

  // `own_line` and `own_at` differ between threads, and share no bit with `line` and `at`. Kept apart from those
  // constants, they cost a register or two and not one for each access.
  TW_METHOD E *place(uint32_t line, uint32_t at, uint32_t own_line, uint32_t own_at) const {
    const auto twist = [](uint32_t of) { return of % 8 * SPAN / (4 * STEP) * PIECE % SPAN; };
    const uint32_t own = tw_opaque((own_line * PITCH + (own_at ^ twist(own_line))) * SIZE);
    const uint32_t first = tw_opaque(slot * SLOT * SIZE + (own ^ (IS_SWIZZLED ? at % SPAN ^ twist(line) : 0) * SIZE));
    return (E *)((char *)data + first) + line * PITCH + (IS_SWIZZLED ? at / SPAN * SPAN : at);
  }
  TW_METHOD const E &at(int side, int k) const {
    static_assert(!IS_SWIZZLED);
    return data[slot * SLOT + (ALONG_K ? side * PITCH + k : k * PITCH + side)];
  }

  // A step of K for 16 places of the side, as quarters of 8 places and 16 bytes. Of each quarter, a
  // thread gets word `thread % 4` of place `thread / 4`. The quarters of a go along the side first.
  template <bool IS_A> TW_METHOD void load(uint32_t *words, int side, int step) const {
    const int thread = tw_thread() % 32;
    const auto side_of = [](int quarter) { return 8 * (IS_A ? quarter % 2 : quarter / 2); };
    const auto k_of = [](int quarter) { return PIECE * (IS_A ? quarter / 2 : quarter % 2); };
    if constexpr (ALONG_K) {
      tw_load_matrices<false>(words, place(side, STEP * step, side_of(thread / 8) + thread % 8, k_of(thread / 8)));
    } else if constexpr (sizeof(E) == 2) {
      tw_load_matrices<true>(words, place(STEP * step, side, k_of(thread / 8) + thread % 8, side_of(thread / 8)));
    } else {
      constexpr int PACKED = 4 / sizeof(E);
      TW_UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        words[quarter] = 0;
        TW_UNROLL for (int e = 0; e < PACKED; e++) {
          const E element =
              at(side + side_of(quarter) + thread / 4, STEP * step + k_of(quarter) + thread % 4 * PACKED + e);
          if constexpr (PACKED == 1) words[quarter] = tw_bits_of(element);
          else words[quarter] |= (uint32_t)element << 8 * e;
        }
      }
    }
  }
  template <class Slabs> TW_METHOD void load_slab(uint32_t *words, int slab, int step) const {
    load<true>(words, Slabs::first_row(slab), step);
  }
};

// PIECE bytes of a line are contiguous and aligned at a time; 0 promises nothing.
template <int THREADS, int PIECE, bool ASYNCHRONOUS, class E, int SIDE, int K, int PITCH, bool ALONG_K, int SWIZZLE>
TW_INLINE void tw_stage(tw_staged<E, SIDE, K, PITCH, ALONG_K, SWIZZLE> tile, const E *from,
                        int64_t side_stride, int64_t k_stride, int side, int k) {
  constexpr int LINES = ALONG_K ? SIDE : K, LENGTH = decltype(tile)::LENGTH;
  constexpr int EACH = PIECE ? PIECE / sizeof(E) : 1, PIECES = LENGTH / EACH;
  // The threads form a rectangle, so that their places differ between iterations by constants.
  constexpr int ACROSS = PIECES > 16 ? 32 : PIECES > 8 ? 16 : PIECES > 4 ? 8 : PIECES > 2 ? 4 : 2;
  constexpr int DOWN = THREADS / ACROSS;
  const int lines = ALONG_K ? side : k, length = ALONG_K ? k : side;
  const int64_t line_stride = ALONG_K ? side_stride : k_stride;
  const int64_t stride = ALONG_K ? k_stride : side_stride;
  const int first_line = tw_thread() / ACROSS, first = tw_thread() % ACROSS * EACH;
  const E *own = from + first_line * line_stride + first * stride;
  if constexpr (ASYNCHRONOUS) own = tw_opaque(own);

  const auto copy_line = [&](int down, bool is_whole) {
    TW_UNROLL for (int across = 0; across < LENGTH; across += ACROSS * EACH) {
      const int line = first_line + down, at = first + across;
      if ((LINES % DOWN && line >= LINES) || (PIECES % ACROSS && at >= LENGTH)) continue;
      const E *source = own + down * line_stride + across * stride;
      E *place = tile.place(down, across, first_line, first);
      const int left = is_whole ? EACH : line < lines && at < length ? length - at : 0;
      if constexpr (ASYNCHRONOUS) {
        if (is_whole) tw_start_copy<PIECE>(place, source);
        else tw_start_copy<PIECE>(place, left ? source : from, (left < EACH ? left : EACH) * sizeof(E));
      } else {
        if constexpr (PIECE > 0) {
          if (uint32_t words[PIECE / 4]; left >= EACH) {
            tw_read_words<PIECE>(words, source), tw_write_words<PIECE>(place, words);
            continue;
          }
        }
        TW_UNROLL for (int e = 0; e < EACH; e++) place[e] = e < left ? source[e] : E(0);
      }
    }
  };
  if (PIECE == 16 && lines == LINES && length == LENGTH) {
    TW_UNROLL for (int down = 0; down < LINES; down += DOWN) copy_line(down, true);
  } else if constexpr (ASYNCHRONOUS) {
    TW_NO_UNROLL for (int down = 0; down < LINES; down += DOWN) copy_line(down, false);
  } else {
    TW_UNROLL_SOME for (int down = 0; down < LINES; down += DOWN) copy_line(down, false);
  }
}

// A 16-bit `a` that is in registers as fragments.
template <int ROWS, int COLUMNS> struct tw_fragments {
  const tw_b16 (&vectors)[ROWS][COLUMNS];

  template <class Slabs> TW_METHOD void load_slab(uint32_t *words, int slab, int step) const {
    TW_UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      const int n = 2 * step + quarter / 2;
      words[quarter] = n < COLUMNS ? vectors[2 * slab + quarter % 2][n < COLUMNS ? n : 0].word[0] : 0;
    }
  }
};
// Clears what lies beyond `k`, which may be anything, NaN included.
template <int ROWS, int COLUMNS>
TW_INLINE tw_fragments<ROWS, COLUMNS> tw_held(tw_b16 (&vectors)[ROWS][COLUMNS], int k) {
  if (k < 8 * COLUMNS) {
    TW_UNROLL for (int n = 0; n < COLUMNS; n++) {
      const int left = k - 8 * n - 2 * (int)(tw_thread() % 4);
      TW_UNROLL for (int row = 0; row < ROWS; row++) vectors[row][n].word[0] &= left > 1 ? ~0u : left > 0 ? 0xffff : 0;
    }
  }
  return {vectors};
}
