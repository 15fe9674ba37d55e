// Bulk copies, by one thread of a block of 32. The data is at `offset`, and an mbarrier is at the start.

INLINE void start_expecting(u32 bytes) {
  if (threadIdx.x == 0) initialise(address_of(0), 1), expect(address_of(0), bytes);
}

extern "C" __global__ void load(const __grid_constant__ TensorMap map, int x, int y, u32 *image, u32 bytes,
                                u32 offset) {
  start_expecting(bytes);
  if (threadIdx.x == 0) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    load_box(address_of(offset), map, x, y, address_of(0));
  }
  __syncthreads();
  await_phase(address_of(0), 0);
  copy_words(image, shared + offset, bytes);
}

extern "C" __global__ void store(const __grid_constant__ TensorMap map, int x, int y, u32 *image, u32 bytes,
                                 u32 offset) {
  copy_words(shared + offset, image, bytes);
  proxy_fence();
  __syncthreads();
  if (threadIdx.x == 0) store_box(map, x, y, address_of(offset)), commit_stores(), await_sources<0>();
}

// Stores three rows of 32 words from two buffers, and notes what global memory shows of them after each wait.
extern "C" __global__ void store_rows(volatile u32 *rows, u32 *seen) {
  for (u32 row = 0; row < 3; row++) {
    if (threadIdx.x == 0) await_sources<1>();
    __syncthreads();
    ((u32 *)shared)[row % 2 * 32 + threadIdx.x] = row + 1;
    proxy_fence();
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;" ::"l"(rows + 32 * row),
                   "r"(address_of(row % 2 * 128))
                   : "memory");
      commit_stores();
    }
  }
  if (threadIdx.x) return;
  await_sources<0>();
  for (u32 row = 0; row < 3; row++) seen[row] = rows[32 * row];
  await_stores<1>();
  for (u32 row = 0; row < 3; row++) seen[3 + row] = rows[32 * row];
}

// The first block multicasts `bytes` to both. Each passes them on to the other, which adds them to `sums`.
extern "C" __global__ void __cluster_dims__(2) relay(const float *x, float *sums, u32 bytes) {
  const u32 first = address_of(0), second = address_of(8), data = address_of(16), other = blockIdx.x ^ 1;
  start_expecting(bytes);
  if (threadIdx.x == 0) initialise(second, 1), expect(second, bytes);
  cluster_barrier();
  if (threadIdx.x == 0) {
    if (blockIdx.x == 0)
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], "
          "%2, [%3], %4;" ::"r"(data),
          "l"(x), "r"(bytes), "r"(first), "h"((unsigned short)3)
          : "memory");
    await_phase(first, 0);
    asm volatile(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            in_block(data + bytes, other)),
        "r"(data), "r"(bytes), "r"(in_block(second, other))
        : "memory");
    await_phase(second, 0);
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
                 "r"(data + bytes), "r"(bytes)
                 : "memory");
    commit_stores(), await_sources<0>();
  }
  __syncwarp();
  cluster_barrier();  // the other block may still be reading this one's data
}

// Each thread stores two words in the other block, and reads the two that its neighbour there has sent.
extern "C" __global__ void __cluster_dims__(2) exchange(u32 *out) {
  const u32 arrived = address_of(0), other = blockIdx.x ^ 1, thread = 32 * blockIdx.x + threadIdx.x;
  start_expecting(32 * 8);
  cluster_barrier();
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
               :
               : "r"(in_block(address_of(8 + 8 * (threadIdx.x ^ 1)), other)), "r"(thread), "r"(~thread),
                 "r"(in_block(arrived, other))
               : "memory");
  await_phase(arrived, 0);
  ((u64 *)out)[thread] = ((u64 *)shared)[1 + threadIdx.x];
}
