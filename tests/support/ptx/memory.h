// The state spaces, and the checks on every access to them.
#pragma once

#include "machine.h"

// Where each space lies among generic addresses. Global addresses are the host's own.
constexpr uint64_t SHARED_WINDOW = 0x5000ull << 48, LOCAL_WINDOW = 0x6000ull << 48, WINDOW_BYTES = 1ull << 32;
// A `.shared::cluster` address has `rank + 1` from this bit up, or 0 for the thread's own block.
constexpr int RANK_SHIFT = 24;

// Bytes that are known to exist.
struct Place {
  uint8_t *data;
  // If they are shared memory, whose and where.
  Block *block = nullptr;
  uint32_t address = 0;
};

// These check the alignment and the bounds, but record no access.
Place locate(Warp &, int lane, Space, uint64_t address, uint64_t bytes, uint32_t alignment);
Place locate_shared(Warp &, int lane, Space, uint64_t address, uint64_t bytes, uint32_t alignment);

// An aligned load may reach over the ends of an allocation, since it cannot cross a page. This returns the
// part that lies within one, and the caller takes the rest to be poison.
Span readable_part(Warp &, int lane, uint64_t global_address, uint32_t bytes, uint32_t alignment);

enum Atomicity : bool { PLAIN, ATOMIC };
void load(Warp &, int lane, const Place &, void *to, uint32_t bytes, Atomicity = PLAIN);
void store(Warp &, int lane, const Place &, const void *from, uint32_t bytes, Atomicity = PLAIN);
// Of `bytes` that are aligned to their size.
void load(Warp &, int lane, Space, uint64_t address, void *to, uint32_t bytes, Atomicity = PLAIN);

// Enters an access to shared memory in its shadow. A conflict is a fault.
void record(Warp &, const Access &, const Place &, uint32_t bytes, bool changes_nothing = false);

uint64_t window_of(const Launch &, Space);
// Turns a generic address into one of the space that it lies in.
void resolve_generic(Space &space, uint64_t &address);
