// What our stand-in for `cuTensorMapEncodeTiled` puts in a `CUtensorMap`. The real one's bits are not public.
#pragma once

#include "types.h"

struct TensorMap {
  static constexpr uint64_t MARK = 0x70616d726f736e74;
  static constexpr int BYTES = 128, ALIGNMENT = 64, MAX_RANK = 5;

  uint64_t mark, address;
  // The innermost axis comes first. Strides are in bytes.
  uint64_t sizes[MAX_RANK], strides[MAX_RANK];
  // For each axis, how many elements a copy moves, and the distance between them in the tensor.
  uint16_t counts[MAX_RANK];
  uint8_t steps[MAX_RANK];
  uint8_t rank, data_type, swizzle_span;
  bool fills_with_nan;

  const Type &type() const;
};
static_assert(sizeof(TensorMap) <= TensorMap::BYTES);
