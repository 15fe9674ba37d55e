// Products of tiles whose sums are fragments: `sums[step][n]` has the row `tw_fragment_row(step)`, and the
// columns `8 * n + 2 * (thread % 4)` and the next. An operand's side is the rows of a, or the columns of b.

template <int THREADS> TW_INLINE int tw_slab_row(int slab) {
  return (slab * (THREADS / 32) + tw_thread() / 32) * 16;
}
template <int THREADS> TW_INLINE int tw_fragment_row(int step) {
  return tw_slab_row<THREADS>(step / 2) + step % 2 * 8 + tw_thread() % 32 / 4;
}

// An operand in shared memory, padded with zeros. Lines are PITCH apart and end in 16 unused bytes.
template <class E, int SIDE, int DEPTH, int PITCH, bool ALONG_DEPTH> struct tw_staged {
  static constexpr int STEP = 32 / sizeof(E), STEPS = DEPTH / STEP;
  E *data;

  TW_METHOD const E &at(int side, int depth) const {
    return data[ALONG_DEPTH ? side * PITCH + depth : depth * PITCH + side];
  }

  // A step of the depth for 16 places of the side, as quarters of 8 places and 16 bytes. Of each quarter, a
  // thread gets word `thread % 4` of place `thread / 4`. The quarters of a go along the side first.
  template <bool IS_A> TW_METHOD void load(uint32_t *words, int side, int step) const {
    const int thread = tw_thread() % 32;
    const auto side_of = [=](int quarter) { return side + 8 * (IS_A ? quarter % 2 : quarter / 2); };
    const auto depth_of = [=](int quarter) {
      return STEP * step + STEP / 2 * (IS_A ? quarter / 2 : quarter % 2);
    };
    if constexpr (ALONG_DEPTH) {
      tw_load_matrices<false>(words, &at(side_of(thread / 8) + thread % 8, depth_of(thread / 8)));
    } else if constexpr (sizeof(E) == 2) {
      tw_load_matrices<true>(words, &at(side_of(thread / 8), depth_of(thread / 8) + thread % 8));
    } else {
      constexpr int PACKED = 4 / sizeof(E);
      TW_UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        words[quarter] = 0;
        TW_UNROLL for (int e = 0; e < PACKED; e++) {
          const E element = at(side_of(quarter) + thread / 4, depth_of(quarter) + thread % 4 * PACKED + e);
          if constexpr (PACKED == 1) words[quarter] = tw_bits_of(element);
          else words[quarter] |= (uint32_t)element << 8 * e;
        }
      }
    }
  }
  template <int THREADS> TW_METHOD void load_slab(uint32_t *words, int slab, int step) const {
    load<true>(words, tw_slab_row<THREADS>(slab), step);
  }
};

// PIECE bytes of a line are contiguous and aligned at a time; 0 promises nothing.
template <int THREADS, int PIECE, bool ASYNCHRONOUS, class E, int SIDE, int DEPTH, int PITCH,
          bool ALONG_DEPTH>
TW_INLINE void tw_stage(tw_staged<E, SIDE, DEPTH, PITCH, ALONG_DEPTH> tile, const E *from,
                        int64_t side_stride, int64_t depth_stride, int side, int depth) {
  constexpr int LINES = ALONG_DEPTH ? SIDE : DEPTH, LENGTH = PITCH - 16 / sizeof(E);
  constexpr int EACH = PIECE ? PIECE / sizeof(E) : 1, PIECES = LENGTH / EACH;
  // The threads form a rectangle, so that their places differ from turn to turn by constants.
  constexpr int ACROSS = PIECES > 16 ? 32 : PIECES > 8 ? 16 : PIECES > 4 ? 8 : PIECES > 2 ? 4 : 2;
  constexpr int DOWN = THREADS / ACROSS;
  const int lines = ALONG_DEPTH ? side : depth, length = ALONG_DEPTH ? depth : side;
  const int64_t line_stride = ALONG_DEPTH ? side_stride : depth_stride;
  const int64_t stride = ALONG_DEPTH ? depth_stride : side_stride;
  const int first_line = tw_thread() / ACROSS, first = tw_thread() % ACROSS * EACH;
  const E *const own = from + first_line * line_stride + first * stride;

  const auto copy_line = [&](int down) {
    TW_UNROLL for (int across = 0; across < LENGTH; across += ACROSS * EACH) {
      const int line = first_line + down, at = first + across;
      if ((LINES % DOWN && line >= LINES) || (PIECES % ACROSS && at >= LENGTH)) continue;
      const E *source = own + down * line_stride + across * stride;
      E *place = tile.data + line * PITCH + at;
      const int left = line < lines && at < length ? length - at : 0;
      if constexpr (ASYNCHRONOUS) {
        tw_start_copy<PIECE>(place, left ? source : from, (left < EACH ? left : EACH) * sizeof(E));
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
  if constexpr (PIECE == 16) {
    TW_UNROLL for (int down = 0; down < LINES; down += DOWN) copy_line(down);
  } else {
    TW_UNROLL_SOME for (int down = 0; down < LINES; down += DOWN) copy_line(down);
  }
}

// A 16-bit `a` that is in registers as fragments. What lies beyond `depth` may be anything, NaN included.
template <int ROWS, int COLUMNS> struct tw_fragments {
  const tw_b16 (&vectors)[ROWS][COLUMNS];
  int depth;

  template <int THREADS> TW_METHOD void load_slab(uint32_t *words, int slab, int step) const {
    TW_UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      const int n = 2 * step + quarter / 2, left = depth - 8 * n - 2 * (int)(tw_thread() % 4);
      words[quarter] = n < COLUMNS ? vectors[2 * slab + quarter % 2][n < COLUMNS ? n : 0].word[0] : 0;
      if (depth < 8 * n + 8) words[quarter] &= left > 1 ? ~0u : left > 0 ? 0xffff : 0;
    }
  }
};
template <int ROWS, int COLUMNS>
TW_INLINE tw_fragments<ROWS, COLUMNS> tw_held(const tw_b16 (&vectors)[ROWS][COLUMNS], int depth) {
  return {vectors, depth};
}

// How a dtype is multiplied: by the tensor cores, or else widened and with one multiply-add at a time.
#define TW_BY_MMA(T, ROUNDED)                                                                               \
  struct tw_by_mma_##T {                                                                                    \
    static constexpr bool ON_TENSOR_CORES = true;                                                           \
    TW_INLINE uint32_t prepare(uint32_t word) { return ROUNDED(word); }                                     \
    template <class S> TW_INLINE void add(S *sums, const uint32_t *a, const uint32_t *b) {                  \
      tw_tensor_core_##T(sums, a, b);                                                                       \
    }                                                                                                       \
  };
TW_BY_MMA(f16, ) TW_BY_MMA(bf16, ) TW_BY_MMA(i8, ) TW_BY_MMA(u8, ) TW_BY_MMA(tf32, tw_round_to_tf32)

#define TW_BY_FMA(T, E, S, widened, sum)                                                                    \
  struct tw_by_fma_##T        {                                                                             \
    static constexpr bool ON_TENSOR_CORES = false;                                                          \
    TW_INLINE S prepare(E x) { return widened; }                                                            \
    TW_INLINE S add(S c, S a, S b) { return sum; }                                                          \
  };
TW_BY_FMA(f32, float, float, x, fmaf(a, b, c))
TW_BY_FMA(f64, double, double, x, fma(a, b, c))
TW_BY_FMA(e4m3, uint8_t, float, tw_e4m3_to_f32(tw_splat(x))[0], fmaf(a, b, c))
TW_BY_FMA(e5m2, uint8_t, float, tw_e5m2_to_f32(tw_splat(x))[0], fmaf(a, b, c))
TW_BY_FMA(i16, uint16_t, uint32_t, (int16_t)x, a * b + c)
TW_BY_FMA(u16, uint16_t, uint32_t, x, a * b + c)
TW_BY_FMA(i32, int32_t, uint32_t, x, a * b + c)
TW_BY_FMA(u32, uint32_t, uint32_t, x, a * b + c)
TW_BY_FMA(i64, int64_t, uint64_t, x, a * b + c)
TW_BY_FMA(u64, uint64_t, uint64_t, x, a * b + c)

// `sums += a @ b`. Rows and columns beyond the tile's extents get sums too, which nothing reads.
template <int THREADS, class By, class S, int ROWS, int COLUMNS, class A, class B>
TW_INLINE void tw_multiply(tw_vector<S> (&sums)[ROWS][COLUMNS], A a, B b, int rows) {
  if (tw_slab_row<THREADS>(0) >= rows) return;
  if constexpr (By::ON_TENSOR_CORES) {
    TW_UNROLL for (int step = 0; step < B::STEPS; step++) {
      uint32_t left[ROWS / 2][4], right[4];
      TW_UNROLL for (int slab = 0; slab < ROWS / 2; slab++) {
        a.template load_slab<THREADS>(left[slab], slab, step);
        TW_UNROLL for (int w = 0; w < 4; w++) left[slab][w] = By::prepare(left[slab][w]);
      }
      TW_UNROLL for (int n = 0; n < COLUMNS; n++) {
        if (n % 2 == 0) {
          b.template load<false>(right, 8 * n, step);
          TW_UNROLL for (int w = 0; w < 4; w++) right[w] = By::prepare(right[w]);
        }
        TW_UNROLL for (int slab = 0; slab < ROWS / 2; slab++) {
          tw_vector<S> &upper = sums[2 * slab][n], &lower = sums[2 * slab + 1][n];
          S four[] = {upper[0], upper[1], lower[0], lower[1]};
          By::add(four, left[slab], right + n % 2 * 2);
          TW_EACH_LANE upper.set(l, four[l]), lower.set(l, four[2 + l]);
        }
      }
    }
  } else {
    TW_UNROLL_SOME for (int depth = 0; depth < B::STEPS * B::STEP; depth++) {
      decltype(By::prepare(0)) left[ROWS];
      TW_UNROLL for (int row = 0; row < ROWS; row++)
        left[row] = By::prepare(a.at(tw_fragment_row<THREADS>(row), depth));
      TW_UNROLL for (int n = 0; n < COLUMNS; n++) TW_EACH_LANE {
        const auto right = By::prepare(b.at(8 * n + 2 * (tw_thread() % 4) + l, depth));
        TW_UNROLL for (int row = 0; row < ROWS; row++)
          sums[row][n].set(l, By::add(sums[row][n][l], left[row], right));
      }
    }
  }
}
