// Float arithmetic. An approximate instruction gives the exact result, rounded, unless the ISA says that it
// drops something.
#include "floats.h"

namespace {

using U = uint64_t;

// `f` takes floats or doubles. The 16-bit types are computed as doubles, and then rounded.
template <class F, class... Bits>
Action arithmetic_on(Instruction &in, F f) {
  const Rounding rounding = in.take_rounding().value_or(Rounding::NEAREST_EVEN);
  const bool flushes = in.take("ftz"), saturates = in.take("sat"), rectifies = in.take("relu");
  const Type type = in.take_type();
  const bool is_plain = !flushes && !saturates && !rectifies && type.elements == 1;
  if (is_plain && type.bits == 32)
    return rounded(rounding, lanewise(in, [=](Bits... a) { return result_bits(f(from_bits<float>(a)...)); }));
  if (is_plain && type.bits == 64)
    return rounded(rounding,
                   lanewise(in, [=](Bits... a) { return to_bits<double>(f(from_bits<double>(a)...)); }));

  const auto element = [=](Bits... a) -> U {
    if (flushes) ((a = flushed(type, a)), ...);
    double x = type.bits == 32 ? f(from_bits<float>(a)...) : f(value_of(type, a)...);
    if (saturates) x = saturated(x);
    if (rectifies && x <= 0) x = 0;
    const U bits = type.bits == 32 ? result_bits(x)
                   : type.format   ? type.format->encode(x, rounding)
                                   : to_bits(x);
    return flushes ? flushed(type, bits) : bits;
  };
  return rounded(rounding, lanewise(in, [=](Bits... a) {
                   U result = 0;
                   for (int shift = 0; shift < type.bits * type.elements; shift += type.bits)
                     result |= element(a >> shift...) << shift;
                   return result;
                 }));
}

template <class F>
Action unary(Instruction &in, F f) {
  return arithmetic_on<F, U>(in, f);
}
template <class F>
Action binary(Instruction &in, F f) {
  return arithmetic_on<F, U, U>(in, f);
}

Action add(Instruction &in) { return binary(in, std::plus<>()); }
Action subtract(Instruction &in) { return binary(in, std::minus<>()); }
Action multiply(Instruction &in) { return binary(in, std::multiplies<>()); }

// The sum of a 16-bit `fma` can need more than a double's digits. An inexact one is made odd, so that the
// second rounding cannot take it for a tie.
double fma_rounded_to_odd(double a, double b, double c) {
  const double product = a * b, sum = product + c, from_c = sum - product;
  const double error = (product - (sum - from_c)) + (c - from_c);
  if (!std::isfinite(sum) || error == 0 || to_bits(sum) & 1) return sum;
  return std::nextafter(sum, error * INFINITY);
}

Action fused_multiply_add(Instruction &in) {
  const auto fused = [](auto a, auto b, auto c) { return std::fma(a, b, c); };
  if (find_type(in.modifiers.back())->bits == 16)
    return arithmetic_on<decltype(&fma_rounded_to_odd), U, U, U>(in, fma_rounded_to_odd);
  return arithmetic_on<decltype(fused), U, U, U>(in, fused);
}

Action divide(Instruction &in) {
  // It multiplies by the reciprocal, which is flushed to zero for a divisor beyond 2^126.
  if (in.take("approx"))
    return binary(in, [](auto a, auto b) { return std::fabs(b) > 0x1p126f ? a * (0 / b) : a / b; });
  in.take("full");
  return binary(in, std::divides<>());
}

Action approximate(Instruction &in, double (*f)(double)) {
  in.require("approx");
  // These two look at the upper word only, and give only an upper word.
  if (in.modifiers == std::vector<std::string>{"ftz", "f64"}) {
    const auto upper = [](double x) {
      return from_bits<double>(x != x ? 0x7fffffffull << 32 : to_bits(x) >> 32 << 32);
    };
    return unary(in, [=](double a) { return upper(f(upper(a))); });
  }
  return unary(in, [=](auto a) -> decltype(a) { return f(a); });
}

bool is_approximate(const Instruction &in) { return in.modifiers[0] == "approx"; }

Action reciprocal(Instruction &in) {
  if (is_approximate(in)) return approximate(in, [](double a) { return 1 / a; });
  return unary(in, [](auto a) { return 1 / a; });
}

Action square_root(Instruction &in) {
  in.take("approx");
  return unary(in, [](auto a) { return std::sqrt(a); });
}

// Without `.NaN`, a NaN loses to a number. Negative zero is below positive zero.
template <bool IS_MAXIMUM>
Action extremum(Instruction &in) {
  const auto of_two = [keeps_nan = in.take("NaN")](auto a, auto b) {
    if (a != a || b != b) return keeps_nan == (a != a) ? a : b;
    return (a == b ? std::signbit(a) : a < b) == IS_MAXIMUM ? b : a;
  };
  if (in.operands.size() == 3) return binary(in, of_two);
  const auto of_three = [=](auto a, auto b, auto c) { return of_two(of_two(a, b), c); };
  return arithmetic_on<decltype(of_three), U, U, U>(in, of_three);
}

Action copy_sign(Instruction &in) {
  const U sign = 1ull << (in.take_type().bits - 1);
  return lanewise(in, [=](U from, U onto) { return (from & sign) | (onto & ~sign); });
}

const Opcodes OPCODES = {
    {"add:float", add},
    {"sub:float", subtract},
    {"mul:float", multiply},
    {"fma:float", fused_multiply_add},
    {"mad:float", fused_multiply_add},
    {"div:float", divide},
    {"rcp:float", reciprocal},
    {"sqrt:float", square_root},
    {"min:float", extremum<false>},
    {"max:float", extremum<true>},
    {"copysign:float", copy_sign},
    // The sign of a NaN that these return is unspecified.
    {"neg:float", [](Instruction &in) { return unary(in, std::negate<>()); }},
    {"abs:float", [](Instruction &in) { return unary(in, [](auto a) { return std::fabs(a); }); }},
    {"rsqrt:float",
     [](Instruction &in) { return approximate(in, [](double a) { return 1 / std::sqrt(a); }); }},
    {"ex2:float", [](Instruction &in) { return approximate(in, std::exp2); }},
    {"lg2:float", [](Instruction &in) { return approximate(in, std::log2); }},
    {"sin:float", [](Instruction &in) { return approximate(in, std::sin); }},
    {"cos:float", [](Instruction &in) { return approximate(in, std::cos); }},
    {"tanh:float", [](Instruction &in) { return approximate(in, std::tanh); }},
};

}  // namespace
