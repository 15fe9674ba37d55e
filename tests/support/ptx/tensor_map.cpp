// Stands in for the driver's `cuTensorMapEncodeTiled`, with the limits that cuda.h documents.
#include "tensor_map.h"

#include <iterator>

#include "instructions/swizzle.h"

namespace {

constexpr int INVALID_VALUE = 1, NOT_SUPPORTED = 801;
// In the order of `CUtensorMapDataType`. The later ones round or unpack what they load.
constexpr const char *TYPE_NAMES[] = {"u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16"};

struct Refusal {
  int code;
  const char *reason;
};
thread_local const char *last_reason = "";

void require(bool condition, const char *reason, int code = INVALID_VALUE) {
  if (!condition) throw Refusal{code, reason};
}

void set_axes(TensorMap &map, const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
              const uint32_t *steps) {
  for (int axis = 0; axis < map.rank; axis++) {
    require(sizes[axis] >= 1 && sizes[axis] <= 1ull << 32, "a size must be from 1 to 2^32");
    require(box[axis] >= 1 && box[axis] <= 256, "a side of the box must be from 1 to 256");
    require(steps[axis] >= 1 && steps[axis] <= 8, "an element stride must be from 1 to 8");
    require(!axis || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40),
            "a stride must be a multiple of 16 below 2^40");
    map.sizes[axis] = sizes[axis];
    map.strides[axis] = axis ? strides[axis - 1] : map.type().bytes();
    map.steps[axis] = axis ? steps[axis] : 1;
    map.counts[axis] = (box[axis] + map.steps[axis] - 1) / map.steps[axis];
  }
}

}  // namespace

const Type &TensorMap::type() const { return *find_type(TYPE_NAMES[data_type]); }

#pragma GCC visibility push(default)
extern "C" {

// What is valid but has no model here is answered with CUDA_ERROR_NOT_SUPPORTED.
int cuTensorMapEncodeTiled(void *result, unsigned data_type, uint32_t rank, void *address,
                           const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
                           const uint32_t *steps, unsigned interleave, unsigned swizzle, unsigned promotion,
                           unsigned fill) try {
  require(uint64_t(result) % TensorMap::ALIGNMENT == 0, "the tensor map must be aligned to 64 bytes");
  require(data_type < 16 && interleave < 3 && swizzle < 7 && promotion < 4 && fill < 2,
          "an enum is out of range");
  require(data_type < std::size(TYPE_NAMES) && !interleave && swizzle < 4,
          "this data type, interleave or swizzle is not modelled", NOT_SUPPORTED);
  require(rank >= 1 && rank <= TensorMap::MAX_RANK, "the rank must be from 1 to 5");
  require(uint64_t(address) % 16 == 0, "the tensor must be aligned to 16 bytes");

  TensorMap map = {TensorMap::MARK, uint64_t(address)};
  map.rank = rank, map.data_type = data_type, map.swizzle_span = CHUNK_BYTES << swizzle,
  map.fills_with_nan = fill;
  set_axes(map, sizes, strides, box, steps);
  const uint32_t row_bytes = box[0] * map.type().bytes();
  require(row_bytes % CHUNK_BYTES == 0, "a row of the box must be a multiple of 16 bytes");
  require(!swizzle || row_bytes <= map.swizzle_span, "a row of the box must fit the swizzle's span");
  require(!swizzle || row_bytes == map.swizzle_span, "a row shorter than the swizzle's span is not modelled",
          NOT_SUPPORTED);
  require(!fill || map.type().is_float(), "only floats can be filled with NaN");
  std::memset(result, 0, TensorMap::BYTES);
  std::memcpy(result, &map, sizeof map);
  return 0;
} catch (const Refusal &refusal) {
  last_reason = refusal.reason;
  return refusal.code;
}

// Why this thread's last map was refused, which the real driver does not tell.
const char *ptx_tensor_map_refusal() { return last_reason; }
}
#pragma GCC visibility pop
