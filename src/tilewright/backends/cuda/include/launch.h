// The host's side of a launch, through the driver API. The few driver types that it needs are restated here.

#include <stdint.h>

#define TW_INLINE static inline
float fmodf(float, float), floorf(float), copysignf(float, float);
double fmod(double, double), floor(double), copysign(double, double);
#include "scalar.h"
#include "index.h"
#include "entry.h"

typedef struct { // CUlaunchAttribute
  int32_t id, padding;
  union { int32_t flag; int64_t words[8]; };
} tw_launch_attribute;

typedef struct { // CUlaunchConfig
  uint32_t grid[3], block[3], shared_bytes;
  void *stream;
  tw_launch_attribute *attributes;
  uint32_t attribute_count;
} tw_launch_config;

enum { TW_CUDA = 2, TW_DEPENDENT_LAUNCH = 6, TW_INVALID_VALUE = 1 };

typedef struct {
  int (*get_context)(void **);
  int (*push_context)(void *);
  int (*pop_context)(void **);
  int (*launch)(const tw_launch_config *, void *function, void **parameters, void **extra);
  void *context, **functions;
  int32_t device, dependent_launch;
} tw_state;

// The stream that is current in the caller's framework; tvm-ffi has asked for it.
void *TVMFFIEnvGetStream(int32_t device_type, int32_t device_id);

// Launches on the tensors' device, and leaves the caller's current device as it was.
static int tw_launch(const tw_state *state, int kernel, int64_t blocks, uint32_t threads, void **parameters) {
  if (blocks > INT32_MAX) return TW_INVALID_VALUE;
  tw_launch_attribute early_start = {.id = TW_DEPENDENT_LAUNCH, .flag = 1};
  const tw_launch_config config = {
      .grid = {blocks, 1, 1},
      .block = {threads, 1, 1},
      .stream = TVMFFIEnvGetStream(TW_CUDA, state->device),
      .attributes = &early_start,
      .attribute_count = state->dependent_launch,
  };
  void *current = 0;
  int error = state->get_context(&current);
  const int switches = current != state->context;
  if (error || (switches && (error = state->push_context(state->context)))) return error;
  error = state->launch(&config, state->functions[kernel], parameters, 0);
  if (switches) state->pop_context(&current);
  return error;
}
