// Bulk tensor copies from global to shared memory, and the barriers in shared memory that count them.

struct __align__(64) tw_tensor_map { uint64_t words[16]; };
#define TW_TENSOR_MAP const __grid_constant__ tw_tensor_map
// A change of the registers takes effect only if the block is known to be alone.
#define TW_LONE_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

// Three warpgroups start with 168 registers for each thread.
TW_INLINE void tw_give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
TW_INLINE void tw_take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }
// For the threads before the producer.
template <int THREADS> TW_INLINE void tw_barrier_of() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

TW_INLINE void tw_set_up_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
TW_INLINE void tw_publish_rings() {
  tw_fence_proxy();
  __syncthreads();
}
TW_INLINE void tw_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// The phase then also waits for copies of so many bytes.
TW_INLINE void tw_arrive_and_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
TW_INLINE void tw_await_phase(uint32_t barrier, uint32_t parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// For a copy to a cluster's memory, sm_120 calls a routine, and its assembler then ignores `setmaxnreg`.
#if __CUDA_ARCH__ >= 1200
#define TW_BOX_SPACE "shared::cta"
#else
#define TW_BOX_SPACE "shared::cluster"
#endif

// What lies outside the tensor is not read, and gives zeros.
#define TW_BOX(rank, coordinates, ...)                                                                          \
  TW_INLINE void tw_start_box(uint32_t to, const tw_tensor_map &map, uint32_t barrier, const int (&at)[rank]) { \
    asm volatile("cp.async.bulk.tensor." #rank "d." TW_BOX_SPACE ".global.tile.mbarrier::complete_tx::bytes"    \
                 " [%0], [%1, {" coordinates "}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), __VA_ARGS__        \
                 : "memory");                                                                                   \
  }
TW_BOX(2, "%3, %4", "r"(at[0]), "r"(at[1]))
TW_BOX(3, "%3, %4, %5", "r"(at[0]), "r"(at[1]), "r"(at[2]))
TW_BOX(4, "%3, %4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]))
TW_BOX(5, "%3, %4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]))
