// Stands in for device.cuh, so that a CUDA kernel's own text runs on the host. A block's threads are fibers.
// A warp runs on until it meets a barrier, whatever the other warps have done, so a missing barrier shows.
#define TW_EMULATED

#include <stdint.h>
#include <ucontext.h>

#define TW_INLINE static inline
#define TW_METHOD inline
#define TW_KERNEL(threads) static void
#define TW_SHARED alignas(16) static
#define TW_UNROLL
#define TW_UNROLL_SOME
#define TW_UNROLL_ROWS

#define LIBM(name) extern "C" float name##f(float); extern "C" double name(double);
#define LIBM2(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
LIBM(fabs) LIBM(rint) LIBM(floor) LIBM(ceil) LIBM(trunc) LIBM(sqrt) LIBM(exp) LIBM(exp2) LIBM(expm1) LIBM(erf)
LIBM(log) LIBM(log2) LIBM(log10) LIBM(log1p) LIBM(sin) LIBM(cos) LIBM(tan) LIBM(asin) LIBM(acos) LIBM(atan)
LIBM(sinh) LIBM(cosh) LIBM(tanh) LIBM(asinh) LIBM(acosh) LIBM(atanh)
LIBM2(pow) LIBM2(atan2) LIBM2(hypot) LIBM2(copysign) LIBM2(nextafter) LIBM2(fmod)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
static inline float rsqrtf(float x) { return 1 / sqrt((double)x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }

enum Fault { NONE, MISALIGNED = 716, DEADLOCK = 702 };
enum Wait { READY, AT_SHUFFLE, AT_BARRIER, DONE };
enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 18 };

struct Fiber { ucontext_t context; Wait wait; uint32_t offered, received; int distance; };
static Fiber fibers[MOST_THREADS];
static ucontext_t scheduler;
static uint32_t thread, block, blocks;
static Fault fault;
static void (*previous_kernel_ends)();

static void wait_for(Wait reason) {
  fibers[thread].wait = reason;
  swapcontext(&fibers[thread].context, &scheduler);
}

TW_INLINE uint32_t tw_thread() { return thread; }
TW_INLINE uint32_t tw_block() { return block; }
TW_INLINE uint32_t tw_blocks() { return blocks; }
TW_INLINE void tw_barrier() { wait_for(AT_BARRIER); }
TW_INLINE uint32_t tw_shuffle_xor(uint32_t word, int distance) {
  fibers[thread].offered = word, fibers[thread].distance = distance;
  wait_for(AT_SHUFFLE);
  return fibers[thread].received;
}

// The previous kernel's writes land at the last moment that the hardware would allow.
TW_INLINE void tw_await_previous_kernel() {
  if (previous_kernel_ends) previous_kernel_ends();
  previous_kernel_ends = nullptr;
}
TW_INLINE void tw_let_next_kernel_start() {}

template <int BYTES> TW_INLINE void tw_read_words(uint32_t *words, const void *from) {
  if ((uintptr_t)from % BYTES) fault = MISALIGNED;
  __builtin_memcpy(words, from, BYTES);
}
template <int BYTES> TW_INLINE void tw_write_words(void *to, const uint32_t *words) {
  if ((uintptr_t)to % BYTES) fault = MISALIGNED;
  __builtin_memcpy(to, words, BYTES);
}

TW_INLINE float tw_float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
TW_INLINE uint32_t tw_bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
TW_INLINE double tw_double_of(uint64_t bits) { return __builtin_bit_cast(double, bits); }
TW_INLINE uint64_t tw_bits_of(double x) { return __builtin_bit_cast(uint64_t, x); }
TW_INLINE float tw_larger(float a, float b) { return a > b || a != a ? a : b; }
TW_INLINE float tw_smaller(float a, float b) { return a < b || a != a ? a : b; }

static inline uint32_t to_bf16(float x) {
  const uint32_t bits = tw_bits_of(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static inline uint32_t to_f16(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
TW_INLINE uint32_t tw_pack_bf16(float lower, float upper) { return to_bf16(lower) | to_bf16(upper) << 16; }
TW_INLINE uint32_t tw_pack_f16(float lower, float upper) { return to_f16(lower) | to_f16(upper) << 16; }
TW_INLINE float tw_unpack_f16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

static void (*kernel_body)(void **);
static void **kernel_parameters;

static void run_thread() {
  kernel_body(kernel_parameters);
  wait_for(DONE);
}

// Until all of it is at a barrier or done. Every shuffle names the whole warp, so the warp must not diverge.
static Wait run_warp(uint32_t first) {
  for (;;) {
    for (thread = first; thread < first + 32; thread++) swapcontext(&scheduler, &fibers[thread].context);
    for (uint32_t t = first; t < first + 32; t++) {
      if (fibers[t].wait != fibers[first].wait) fault = DEADLOCK;
      fibers[t].received = fibers[t ^ fibers[t].distance].offered;
    }
    if (fault || fibers[first].wait != AT_SHUFFLE) return fibers[first].wait;
  }
}

static int launch(void (*body)(void **), void **parameters, uint32_t count, uint32_t threads, void (*hook)()) {
  static char stacks[MOST_THREADS][STACK_BYTES];
  kernel_body = body, kernel_parameters = parameters, previous_kernel_ends = hook;
  blocks = count, fault = NONE;
  for (block = count; block-- > 0 && !fault;) {
    for (uint32_t t = 0; t < threads; t++) {
      getcontext(&fibers[t].context);
      fibers[t].context.uc_stack = {stacks[t], 0, STACK_BYTES};
      makecontext(&fibers[t].context, run_thread, 0);
    }
    for (uint32_t done = 0; !done && !fault;) {
      for (uint32_t first = 0; first < threads && !fault; first += 32)
        done += 32 * (run_warp(block % 2 ? threads - 32 - first : first) == DONE);
      if (done && done < threads) fault = DEADLOCK;
    }
  }
  return fault;
}

// Unpacks parameters as the driver does. The elements of a braced list are evaluated in order.
template <class... Parameters> struct Call {
  Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
};
template <class... Parameters> static void call(void (*kernel)(Parameters...), void **given) {
  Call<Parameters...>{kernel, *(Parameters *)*given++...};
}

#define EXPORT(name)                                                                                   \
  extern "C" int launch_##name(void **parameters, uint32_t count, uint32_t threads, void (*hook)()) {  \
    return launch([](void **given) { call(name, given); }, parameters, count, threads, hook);          \
  }
