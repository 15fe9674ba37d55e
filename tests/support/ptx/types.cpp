#include "types.h"

#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <utility>

const Type *find_type(const std::string &name) {
  static const std::pair<const char *, Type> types[] = {
      {"b32", {Type::BITS, 32}},
      {"b64", {Type::BITS, 64}},
      {"b16", {Type::BITS, 16}},
      {"b8", {Type::BITS, 8}},
      {"s32", {Type::SIGNED, 32}},
      {"s64", {Type::SIGNED, 64}},
      {"s16", {Type::SIGNED, 16}},
      {"s8", {Type::SIGNED, 8}},
      {"u32", {Type::UNSIGNED, 32}},
      {"u64", {Type::UNSIGNED, 64}},
      {"u16", {Type::UNSIGNED, 16}},
      {"u8", {Type::UNSIGNED, 8}},
      {"f32", {Type::FLOAT, 32, 1, &F32}},
      {"f32x2", {Type::FLOAT, 32, 2, &F32}},
      {"f16", {Type::FLOAT, 16, 1, &F16}},
      {"f16x2", {Type::FLOAT, 16, 2, &F16}},
      {"bf16", {Type::FLOAT, 16, 1, &BF16}},
      {"bf16x2", {Type::FLOAT, 16, 2, &BF16}},
      {"e4m3", {Type::FLOAT, 8, 1, &E4M3}},
      {"e4m3x2", {Type::FLOAT, 8, 2, &E4M3}},
      {"e5m2", {Type::FLOAT, 8, 1, &E5M2}},
      {"e5m2x2", {Type::FLOAT, 8, 2, &E5M2}},
      {"f64", {Type::FLOAT, 64}},
      {"tf32", {Type::FLOAT, 32, 1, &TF32}},
      {"pred", {Type::PREDICATE, 1}},
  };
  for (const auto &[known, type] : types)
    if (name == known) return &type;
  return nullptr;
}

static double power_of_two(int exponent) { return from_bits<double>(uint64_t(exponent + 1023) << 52); }

double Format::decode(uint64_t bits) const {
  bits >>= unused_bits;
  const int width = exponent_bits + mantissa_bits, bias = (1 << (exponent_bits - 1)) - 1;
  const uint64_t magnitude = bits & low_bits(width), infinity = low_bits(exponent_bits) << mantissa_bits;
  if (has_infinity ? magnitude > infinity : magnitude == low_bits(width)) return NAN;
  const int exponent = magnitude >> mantissa_bits;
  const int64_t digits = (magnitude & low_bits(mantissa_bits)) | uint64_t(exponent > 0) << mantissa_bits;
  double value = digits * power_of_two((exponent ? exponent : 1) - bias - mantissa_bits);
  if (has_infinity && magnitude == infinity) value = INFINITY;
  return from_bits<double>(to_bits(value) | bits >> width << 63);
}

uint64_t Format::encode(double value, Rounding rounding, bool saturates) const {
  const int width = exponent_bits + mantissa_bits, bias = (1 << (exponent_bits - 1)) - 1;
  if (std::isnan(value)) return low_bits(width) << unused_bits;
  const bool is_negative = std::signbit(value);
  const bool is_nearest = rounding == Rounding::NEAREST_EVEN || rounding == Rounding::NEAREST_AWAY;
  const bool is_outwards = rounding == (is_negative ? Rounding::DOWN : Rounding::UP);
  const uint64_t beyond = has_infinity ? low_bits(exponent_bits) << mantissa_bits : low_bits(width);

  uint64_t magnitude = beyond;
  if (std::isfinite(value)) {
    const int exponent = std::max(int(to_bits(value) >> 52 & 0x7ff) - 1023, 1 - bias);
    const double units = std::fabs(value) * power_of_two(mantissa_bits - exponent);
    const int64_t whole = units;
    const double rest = units - whole;
    const bool breaks_tie_up = rounding == Rounding::NEAREST_AWAY || whole % 2;
    const bool goes_up = is_nearest ? rest > 0.5 || (rest == 0.5 && breaks_tie_up) : is_outwards && rest > 0;
    // The leading one of a normal number adds the last one to its exponent.
    magnitude = (uint64_t(exponent + bias - 1) << mantissa_bits) + whole + goes_up;
    saturates |= !is_nearest && !is_outwards;
  }
  if (magnitude >= beyond) magnitude = beyond - saturates;
  return (uint64_t(is_negative) << width | magnitude) << unused_bits;
}

std::string text(const char *format, ...) {
  va_list measured, printed;
  va_start(measured, format);
  va_copy(printed, measured);
  std::string result(std::vsnprintf(nullptr, 0, format, measured), '\0');
  std::vsnprintf(result.data(), result.size() + 1, format, printed);
  va_end(measured);
  va_end(printed);
  return result;
}
