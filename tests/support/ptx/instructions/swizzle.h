// How the copy engine and `wgmma` spread a matrix over the banks of shared memory.
#pragma once

#include <cstdint>

// Both move shared memory in chunks of this many bytes.
constexpr uint32_t CHUNK_BYTES = 16;

// Permutes the chunks within each `span` of 32, 64 or 128 bytes. A span of one chunk changes nothing.
// The pattern follows the address itself, not its distance from the start of a tile.
inline uint32_t swizzled(uint32_t address, uint32_t span) {
  return address ^ (address >> 3 & (span - CHUNK_BYTES));
}
