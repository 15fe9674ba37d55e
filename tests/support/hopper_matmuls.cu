// MATMUL is one `wgmma` or `mma`, and D_WORDS, A_WORDS and B_WORDS count the registers of its fragments.

#ifdef B_WORDS
extern "C" __global__ void one_mma(u32 *sums, const u32 *left, const u32 *right) {
  u32 d[D_WORDS], a[A_WORDS], b[B_WORDS];
  load_fragment(d, sums), load_fragment(a, left), load_fragment(b, right);
  MATMUL(d, a, b);
  store_fragment(sums, d);
}
#else

// `image` is what shared memory is to hold, and the descriptors count from its start.
extern "C" __global__ void one_wgmma(u32 *sums, const u32 *left, const u32 *image, u32 bytes,
                                     u64 a_descriptor, u64 b_descriptor, u32 accumulates) {
  u32 d[D_WORDS], a[4];
  load_fragment(d, sums), load_fragment(a, left);
  a_descriptor += address_of(0) >> 4, b_descriptor += address_of(0) >> 4;
  copy_words(shared, image, bytes);
  proxy_fence();
  __syncthreads();
  pin(d), pin(a);
  matmul_fence();
  MATMUL(d, a, a_descriptor, b_descriptor, accumulates);
  commit_matmuls();
  await_matmuls<0>();
  pin(d), pin(a);
  store_fragment(sums, d);
}

#if D_WORDS == 32
// A 128 x 64 result from 16-bit operands that are both contiguous along K. Each of two blocks has 64 rows,
// copies half of B for both, and multiplies in one warpgroup while a fifth warp copies. One thread frees a
// stage for its warpgroup.
enum : u32 { STAGES = 3, TILE = 64 * 128, FULL = 2 * STAGES * TILE, EMPTY = FULL + 8 * STAGES };

INLINE u64 descriptor_of(u32 offset) { return address_of(offset) >> 4 | u64(1024 >> 4) << 32 | 1ull << 62; }

extern "C" __global__ void __cluster_dims__(2)
    pipeline(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
             const __grid_constant__ TensorMap out, int steps) {
  const u32 rank = blockIdx.x;
  if (threadIdx.x < STAGES)
    initialise(address_of(FULL + 8 * threadIdx.x), 1), initialise(address_of(EMPTY + 8 * threadIdx.x), 2);
  cluster_barrier();
  if (threadIdx.x == 128) {
    for (int step = 0; step < steps; step++) {
      const u32 stage = step % STAGES, full = address_of(FULL + 8 * stage);
      await_phase(address_of(EMPTY + 8 * stage), (step / STAGES + 1) % 2);
      expect(full, 2 * TILE);
      load_box(address_of(2 * stage * TILE), a, 64 * step, 64 * rank, full);
      multicast_box(address_of((2 * stage + 1) * TILE + rank * TILE / 2), b, 64 * step, 32 * rank, full, 3);
    }
  } else if (threadIdx.x < 128) {
    u32 d[D_WORDS] = {}, unused[4];
    for (int step = 0; step < steps; step++) {
      const u32 stage = step % STAGES;
      await_phase(address_of(FULL + 8 * stage), step / STAGES % 2);
      pin(d);
      matmul_fence();
#pragma unroll
      for (u32 k = 0; k < 128; k += 32)
        MATMUL(d, unused, descriptor_of(2 * stage * TILE + k), descriptor_of((2 * stage + 1) * TILE + k), 1);
      commit_matmuls();
      await_matmuls<1>();
      if (step && threadIdx.x < 2)
        arrive(in_block(address_of(EMPTY + 8 * ((step - 1) % STAGES)), threadIdx.x));
    }
    await_matmuls<0>();
    pin(d);
#pragma unroll
    for (int r = 0; r < D_WORDS; r++) {
      const u32 row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + r / 2 % 2 * 8,
                column = r / 4 * 8 + threadIdx.x % 4 * 2 + r % 2;
      ((u32 *)shared)[64 * row + column] = d[r];
    }
    proxy_fence();
    asm volatile("bar.sync 1, 128;" ::: "memory");
    if (threadIdx.x == 0) store_box(out, 0, 64 * rank, address_of(0)), commit_stores(), await_sources<0>();
  }
  __syncwarp();
  cluster_barrier();  // the other block may still arrive at this one's mbarriers
}
#endif
#endif
