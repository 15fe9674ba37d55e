// The GPU's instructions for matmuls. Those on matrices need all threads of a warp.

// Four matrices of 8 lines of 16 bytes. Thread `t` of the warp names line `t % 8` of matrix `t / 8`.
template <bool TRANSPOSES> TW_INLINE void tw_load_matrices(uint32_t *words, const void *line) {
#define TW_LDMATRIX(how)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])  \
               : "r"((uint32_t)__cvta_generic_to_shared(line))                   \
               : "memory")
  if constexpr (TRANSPOSES) TW_LDMATRIX(".trans");
  else TW_LDMATRIX("");
}

// Adds a matmul of 16 rows, 8 columns and 32 bytes of K to `sums`.
#define TW_MMA(name, S, constraint, instruction)                                                        \
  TW_INLINE void name(S *sums, const uint32_t *a, const uint32_t *b) {                                  \
    asm volatile("mma.sync.aligned." instruction                                                        \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
                 : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                   \
  }
TW_MMA(tw_tensor_core_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
TW_MMA(tw_tensor_core_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
TW_MMA(tw_tensor_core_tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
TW_MMA(tw_tensor_core_i8, int32_t, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
TW_MMA(tw_tensor_core_u8, int32_t, "+r", "m16n8k32.row.col.s32.u8.u8.s32")

TW_INLINE uint32_t tw_round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}
