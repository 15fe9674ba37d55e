// Matmuls of tiles whose sums are fragments.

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
template <class Slabs, class By, class S, int ROWS, int COLUMNS, class A, class B>
TW_INLINE void tw_multiply(tw_vector<S> (&sums)[ROWS][COLUMNS], A a, B b, int rows) {
  if (tw_for_warp(Slabs::first_row(0) >= rows)) return;
  if constexpr (By::ON_TENSOR_CORES) {
    TW_UNROLL for (int step = 0; step < B::STEPS; step++) {
      uint32_t left[ROWS / 2][4], right[4];
      TW_UNROLL for (int slab = 0; slab < ROWS / 2; slab++) {
        a.template load_slab<Slabs>(left[slab], slab, step);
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
    TW_UNROLL_SOME for (int k = 0; k < B::STEPS * B::STEP; k++) {
      decltype(By::prepare(0)) left[ROWS];
      TW_UNROLL for (int row = 0; row < ROWS; row++)
        left[row] = By::prepare(a.at(Slabs::row(row), k));
      TW_UNROLL for (int n = 0; n < COLUMNS; n++) TW_EACH_LANE {
        const auto right = By::prepare(b.at(8 * n + 2 * (tw_thread() % 4) + l, k));
        TW_UNROLL for (int row = 0; row < ROWS; row++)
          sums[row][n].set(l, By::add(sums[row][n][l], left[row], right));
      }
    }
  }
}
