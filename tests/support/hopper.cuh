// Hopper's instructions, for the executor's own tests. support/hopper.py defines MATMUL before this.

typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(64) TensorMap {
  u64 words[16];
};

extern __shared__ __align__(1024) unsigned char shared[];
#define INLINE __device__ __forceinline__

INLINE u32 address_of(u32 offset) { return __cvta_generic_to_shared(shared + offset); }
INLINE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
INLINE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
INLINE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void initialise(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
INLINE void expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
INLINE void await_phase(u32 barrier, u32 parity) {
  for (u32 is_over = 0; !is_over;)
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.b32 %0, "
        "1, 0, p; }"
        : "=r"(is_over)
        : "r"(barrier), "r"(parity)
        : "memory");
}

INLINE void load_box(u32 to, const TensorMap &map, int x, int y, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}
INLINE void multicast_box(u32 to, const TensorMap &map, int x, int y, u32 barrier, unsigned short blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(blocks)
      : "memory");
}
INLINE void store_box(const TensorMap &map, int x, int y, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
               "r"(x), "r"(y), "r"(from)
               : "memory");
}
INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int LATEST>
INLINE void await_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LATEST) : "memory");
}
template <int LATEST>
INLINE void await_stores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(LATEST) : "memory");
}

INLINE void matmul_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_matmuls() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LATEST>
INLINE void await_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
}

// Keeps the compiler from moving the uses of these registers across a fence or a wait.
template <int COUNT>
INLINE void pin(u32 (&registers)[COUNT]) {
#pragma unroll
  for (int r = 0; r < COUNT; r++) asm volatile("" : "+r"(registers[r])::"memory");
}
template <int COUNT>
INLINE void load_fragment(u32 (&registers)[COUNT], const u32 *from) {
#pragma unroll
  for (int r = 0; r < COUNT; r++) registers[r] = from[threadIdx.x * COUNT + r];
}
template <int COUNT>
INLINE void store_fragment(u32 *to, const u32 (&registers)[COUNT]) {
#pragma unroll
  for (int r = 0; r < COUNT; r++) to[threadIdx.x * COUNT + r] = registers[r];
}
INLINE void copy_words(void *to, const void *from, u32 bytes) {
  for (u32 at = threadIdx.x; at < bytes / 4; at += blockDim.x) ((u32 *)to)[at] = ((const u32 *)from)[at];
}
