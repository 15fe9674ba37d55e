// One fault for each of the sanitizer's tools, which shows that the tool is watching our kernels.
// A block has 64 threads, and `out` has 64 elements. With `is_planted` zero, each kernel is right.

extern "C" __global__ void tilewright_memcheck(int *out, int is_planted) {
  out[threadIdx.x + is_planted] = 1;
}

extern "C" __global__ void tilewright_racecheck(int *out, int is_planted) {
  __shared__ volatile int values[64];
  values[threadIdx.x] = threadIdx.x;
  if (!is_planted) __syncthreads();
  out[threadIdx.x] = values[63 - threadIdx.x];
}

// The mask leaves out threads that take part.
extern "C" __global__ void tilewright_synccheck(int *out, int is_planted) {
  __syncwarp(is_planted ? 0xffff : 0xffffffff);
  out[threadIdx.x] = 1;
}
