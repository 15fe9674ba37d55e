// Lanes, PTX's types, and the faults that end a launch.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

constexpr int WARP = 32;
// What fresh registers and memory hold. It is NaN in every float type, and no valid address.
constexpr uint8_t POISON_BYTE = 0xff;
constexpr uint64_t POISON = ~0ull;

// A set of a warp's threads. `for (int lane : each(lanes))` goes through it.
using Lanes = uint32_t;
constexpr Lanes ALL_LANES = ~0u;
inline int first_of(Lanes lanes) { return __builtin_ctz(lanes); }
inline bool has(Lanes lanes, int lane) { return lanes >> lane & 1; }

struct LaneRange {
  Lanes rest;
  LaneRange begin() const { return *this; }
  LaneRange end() const { return {0}; }
  int operator*() const { return first_of(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator!=(LaneRange other) const { return rest != other.rest; }
};
inline LaneRange each(Lanes lanes) { return {lanes}; }

inline uint64_t low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
inline uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

template <class Float>
Float from_bits(uint64_t bits) {
  Float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
template <class Float>
uint64_t to_bits(Float value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

enum class Rounding { NEAREST_EVEN, NEAREST_AWAY, TOWARDS_ZERO, DOWN, UP };

// A binary float format of at most 32 bits.
struct Format {
  int exponent_bits, mantissa_bits;
  bool has_infinity = true;
  // tf32 lies in the upper bits of a word.
  int unused_bits = 0;

  // Both ignore the bits above the format's own.
  double decode(uint64_t bits) const;
  // With `saturates`, an overflow or an infinity gives the largest finite number.
  uint64_t encode(double value, Rounding = Rounding::NEAREST_EVEN, bool saturates = false) const;
};
inline constexpr Format F32{8, 23}, TF32{8, 10, true, 13}, F16{5, 10}, BF16{8, 7}, E4M3{4, 3, false},
    E5M2{5, 2};

struct Type {
  enum Kind { BITS, UNSIGNED, SIGNED, FLOAT, PREDICATE } kind;
  // Of one element. A packed type such as f16x2 has two.
  int bits, elements = 1;
  // Of every float type but f64.
  const Format *format = nullptr;

  int bytes() const { return bits * elements / 8; }
  bool is_float() const { return kind == FLOAT; }
  bool is_signed() const { return kind == SIGNED; }
  // A register's bits above its type mean nothing. This replaces them by the sign or by zeros.
  uint64_t extend(uint64_t value) const {
    const int spare = 64 - bits * elements;
    return is_signed() ? int64_t(value << spare) >> spare : value << spare >> spare;
  }
};
// Null if `name`, which has no dot, is not that of a type.
const Type *find_type(const std::string &name);

struct Fault {
  // One of those below. Python tells faults apart by it.
  const char *kind;
  std::string message;
  // Of a failed assertion.
  std::string assertion = "", file = "";
  int line = 0;
};
inline constexpr const char *UNSUPPORTED = "unsupported PTX", *INVALID_LAUNCH = "invalid launch",
                            *ILLEGAL_INSTRUCTION = "illegal instruction", *STRAY_ACCESS = "stray access",
                            *MISALIGNED = "misaligned access", *EARLY_ACCESS = "early access", *RACE = "race",
                            *MISSING_FENCE = "missing fence", *SPLIT_WARP = "split warp",
                            *DEADLOCK = "deadlock", *IN_FLIGHT = "in flight",
                            *BANK_CONFLICT = "bank conflict", *ASSERTION = "assertion", *TRAP = "trap";

// As `printf`, into a string.
std::string text(const char *format, ...) __attribute__((format(printf, 1, 2)));
