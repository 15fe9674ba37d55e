// Stands in for device.cuh, so that a CUDA kernel's own text runs on the host. A block's threads are fibers.
// A warp runs on until it meets a barrier, whatever the other warps have done, so a missing barrier shows.
// Odd blocks take their warps and threads in reverse.
#define TW_EMULATED

#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>

#define TW_INLINE static inline
#define TW_METHOD inline
#define TW_KERNEL(threads) static void
#define TW_SHARED alignas(16) static
#define TW_ASSUME(condition) if (!(condition)) fault = ILLEGAL_ADDRESS
#define TW_UNROLL
#define TW_NO_UNROLL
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

enum Fault { NONE, ILLEGAL_ADDRESS = 700, DEADLOCK = 702, MISALIGNED = 716, BANK_CONFLICT = 999 };
enum Wait { READY, AT_SHUFFLE, AT_LOAD, AT_MMA, AT_BARRIER, DONE };
enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 18, MOST_SHARED_BYTES = 228 << 10, MOST_COPIES = 1024 };

// What a thread gives to an instruction of its whole warp.
struct Offer { uint32_t words[6]; };
struct Copy { void *to; const void *from; uint32_t filled, bytes, batch; };
struct Fiber { ucontext_t context; Wait wait; Offer offer; uint32_t batch; int copy_count; Copy copies[MOST_COPIES]; };
static Fiber fibers[MOST_THREADS];
static Offer offers[32];
static bool offers_are_new;
static ucontext_t scheduler;
static uint32_t thread, block, blocks, shared_bytes;
alignas(16) static uint8_t shared_memory[MOST_SHARED_BYTES];
static Fault fault;
static void (*previous_kernel_ends)();

static void wait_for(Wait reason) {
  fibers[thread].wait = reason;
  swapcontext(&fibers[thread].context, &scheduler);
}

// Afterwards `offers` has that of every thread of the warp.
static void meet_warp(Wait instruction, Offer offer) {
  fibers[thread].offer = offer;
  wait_for(instruction);
}

TW_INLINE uint32_t tw_thread() { return thread; }
TW_INLINE uint32_t tw_block() { return block; }
TW_INLINE uint32_t tw_blocks() { return blocks; }
TW_INLINE void tw_barrier() { wait_for(AT_BARRIER); }
TW_INLINE uint32_t tw_shuffle_xor(uint32_t word, int distance) {
  meet_warp(AT_SHUFFLE, {word});
  return offers[thread % 32 ^ distance].words[0];
}
TW_INLINE uint32_t tw_shuffle_down(uint32_t word) {
  meet_warp(AT_SHUFFLE, {word});
  return offers[thread % 32 + (thread % 32 < 31)].words[0];
}
TW_INLINE bool tw_for_warp(bool condition) {
  if (tw_shuffle_down(condition) != condition) fault = DEADLOCK;
  return condition;
}
TW_INLINE void tw_join_warp() { meet_warp(AT_SHUFFLE, {}); }
TW_INLINE uint8_t *tw_shared_memory() { return shared_memory; }

template <class T> TW_INLINE T tw_opaque(T value) { return value; }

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

// atom.add.f32 flushes subnormal inputs and results on global memory.
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
TW_INLINE float tw_atomic_add(float *place, float more) {
  const float old = *place;
  return *place = flushed(flushed(old) + flushed(more)), old;
}
template <class E> TW_INLINE E tw_atomic_add(E *place, E more) {
  const E old = *place;
  return *place = old + more, old;
}
template <class E> TW_INLINE E tw_atomic_replace(E *place, E expected, E value) {
  const E old = *place;
  return *place = old == expected ? value : old, old;
}
TW_INLINE uint16_t tw_atomic_add_f16(uint16_t *place, uint16_t more) {
  const uint16_t old = *place;
  return *place = to_f16(tw_unpack_f16(old) + tw_unpack_f16(more)), old;
}

static bool is_shared(const void *place, uint32_t bytes) {
  return place >= shared_memory && (const uint8_t *)place + bytes <= shared_memory + shared_bytes;
}

// cp.async: the destination is undefined from the start, and is only sure to be written by the wait.
template <int BYTES> TW_INLINE void tw_start_copy(void *to, const void *from, uint32_t filled = BYTES) {
  Fiber &self = fibers[thread];
  if ((uintptr_t)to % BYTES || (uintptr_t)from % BYTES) fault = MISALIGNED;
  if (!is_shared(to, BYTES) || is_shared(from, 1) || filled > BYTES || self.copy_count == MOST_COPIES)
    fault = ILLEGAL_ADDRESS;
  if (fault) return;
  __builtin_memset(to, 0xff, BYTES);
  self.copies[self.copy_count++] = {to, from, filled, BYTES, self.batch};
}
TW_INLINE void tw_end_batch() { fibers[thread].batch++; }
template <int LATEST> TW_INLINE void tw_await_batches_but() {
  Fiber &self = fibers[thread];
  int pending = 0;
  for (int number = 0; number < self.copy_count; number++) {
    const Copy copy = self.copies[number];
    if (self.batch - copy.batch <= LATEST) {
      self.copies[pending++] = copy;
      continue;
    }
    __builtin_memset(copy.to, 0, copy.bytes);
    __builtin_memcpy(copy.to, copy.from, copy.filled);
  }
  self.copy_count = pending;
}
TW_INLINE void tw_await_copies() { tw_end_batch(), tw_await_batches_but<0>(); }

// ldmatrix.m8n8.x4: threads 8m to 8m + 7 give the rows of matrix m, and thread t gets two elements of row
// t / 4 of each, from column 2 * (t % 4). With .trans, rows and columns change places.
// A matrix whose rows share banks would only be slow, but no layout of ours should have one.
template <bool TRANSPOSES> TW_INLINE void tw_load_matrices(uint32_t *words, const void *line) {
  Offer row = {};
  if ((uintptr_t)line % 16) fault = MISALIGNED;
  if (is_shared(line, 16)) __builtin_memcpy(row.words, line, 16);
  else fault = ILLEGAL_ADDRESS;
  row.words[4] = 1 << (uintptr_t)line / 16 % 8;
  meet_warp(AT_LOAD, row);
  uint32_t banks = 0;
  for (int t = thread % 32 / 8 * 8, end = t + 8; t < end; t++) banks |= offers[t].words[4];
  if (banks != 0xff && !fault) fault = BANK_CONFLICT;
  for (int matrix = 0; matrix < 4; matrix++) {
    uint16_t pair[2];
    for (int e = 0; e < 2; e++) {
      const int i = thread % 32 / 4, j = 2 * (thread % 4) + e;
      pair[e] = ((const uint16_t *)offers[8 * matrix + (TRANSPOSES ? j : i)].words)[TRANSPOSES ? i : j];
    }
    __builtin_memcpy(&words[matrix], pair, 4);
  }
}

// mma.m16n8kK, from the PTX manual's tables of where element `i` of a thread's fragment lies.
struct Place { int row, column; };
template <int K> static Place place_in_a(int group, int member, int i) {
  if (K == 8) return {group + (i == 1 || i == 3 ? 8 : 0), member + (i >= 2 ? 4 : 0)};
  if (K == 16) return {group + (i < 2 || (4 <= i && i < 6) ? 0 : 8), member * 2 + (i & 1) + (i >= 4 ? 8 : 0)};
  return {group + (i < 4 || (8 <= i && i < 12) ? 0 : 8), member * 4 + (i & 3) + (i >= 8 ? 16 : 0)};
}
template <int K> static Place place_in_b(int group, int member, int i) {
  if (K == 8) return {member + (i == 1 ? 4 : 0), group};
  if (K == 16) return {member * 2 + (i & 1) + (i >= 2 ? 8 : 0), group};
  return {member * 4 + (i & 3) + (i >= 4 ? 16 : 0), group};
}
template <int K, class E, class S>
static void mma(S *sums, const uint32_t *a, const uint32_t *b, double value(E)) {
  static double left[16][K], right[K][8];
  meet_warp(AT_MMA, {a[0], a[1], a[2], a[3], b[0], b[1]});
  for (int t = 0; t < 32 && offers_are_new; t++) {  // the first thread to go on unpacks for all
    const E *of_a = (const E *)offers[t].words, *of_b = (const E *)(offers[t].words + 4);
    for (int i = 0; i < K / 2; i++) {
      const Place at = place_in_a<K>(t >> 2, t % 4, i);
      left[at.row][at.column] = value(of_a[i]);
    }
    for (int i = 0; i < K / 4; i++) {
      const Place at = place_in_b<K>(t >> 2, t % 4, i);
      right[at.row][at.column] = value(of_b[i]);
    }
  }
  offers_are_new = false;
  for (int i = 0; i < 4; i++) {
    const int row = thread % 32 / 4 + (i < 2 ? 0 : 8), column = thread % 4 * 2 + (i & 1);
    double sum = sums[i];
    for (int k = 0; k < K; k++) sum += left[row][k] * right[k][column];
    sums[i] = K == 32 ? (S)(int64_t)sum : (S)sum;
    // Tensor cores round towards zero.
    if (K < 32 && fabs(sums[i]) > fabs(sum)) sums[i] = nextafterf(sums[i], 0);
  }
}
#define MMA(name, K, E, S, value)                                                         \
  TW_INLINE void tw_tensor_core_##name(S *sums, const uint32_t *a, const uint32_t *b) {   \
    mma<K, E>(sums, a, b, +[](E x) -> double { return value; });                          \
  }
MMA(f16, 16, uint16_t, float, tw_unpack_f16(x))
MMA(bf16, 16, uint16_t, float, tw_float_of((uint32_t)x << 16))
MMA(tf32, 8, uint32_t, float, tw_float_of(x & 0xffffe000))
MMA(i8, 32, int8_t, int32_t, x)
MMA(u8, 32, uint8_t, int32_t, x)

// cvt.rna: to nearest, and ties away from zero.
TW_INLINE uint32_t tw_round_to_tf32(uint32_t bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : (bits + 0x1000) & 0xffffe000;
}

static void (*kernel_body)(void **);
static void **kernel_parameters;

static void run_thread() {
  kernel_body(kernel_parameters);
  if (fibers[thread].copy_count) fault = ILLEGAL_ADDRESS;  // they would land in another block's memory
  wait_for(DONE);
}

// Until all of it is at a barrier or done. It must not diverge at an instruction of the whole warp.
static Wait run_warp(uint32_t first) {
  for (;;) {
    for (uint32_t t = 0; t < 32; t++) {
      thread = first + (block % 2 ? 31 - t : t);
      swapcontext(&scheduler, &fibers[thread].context);
    }
    offers_are_new = true;
    for (uint32_t t = first; t < first + 32; t++) {
      if (fibers[t].wait != fibers[first].wait) fault = DEADLOCK;
      offers[t % 32] = fibers[t].offer;
    }
    if (fault || fibers[first].wait >= AT_BARRIER) return fibers[first].wait;
  }
}

static int launch(void (*body)(void **), void **parameters, uint32_t count, uint32_t threads, uint32_t shared,
                  void (*hook)()) {
  static char stacks[MOST_THREADS][STACK_BYTES];
  kernel_body = body, kernel_parameters = parameters, previous_kernel_ends = hook;
  blocks = count, shared_bytes = shared, fault = NONE;
  for (block = count; block-- > 0 && !fault;) {
    __builtin_memset(shared_memory, 0xff, shared + 1024);  // NaN in every float dtype
    for (uint32_t t = 0; t < threads; t++) {
      fibers[t].copy_count = 0;
      getcontext(&fibers[t].context);
      fibers[t].context.uc_stack = {stacks[t], 0, STACK_BYTES};
      makecontext(&fibers[t].context, run_thread, 0);
    }
    for (uint32_t done = 0; !done && !fault;) {
      for (uint32_t first = 0; first < threads && !fault; first += 32)
        done += 32 * (run_warp(block % 2 ? threads - 32 - first : first) == DONE);
      if (done && done < threads) fault = DEADLOCK;
    }
    for (uint32_t at = shared; at < shared + 1024; at++)
      if (shared_memory[at] != 0xff) fault = ILLEGAL_ADDRESS;
  }
  fflush(stdout);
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
  extern "C" int launch_##name(void **parameters, uint32_t count, uint32_t threads, uint32_t shared,   \
                               void (*hook)()) {                                                       \
    return launch([](void **given) { call(name, given); }, parameters, count, threads, shared, hook);  \
  }
