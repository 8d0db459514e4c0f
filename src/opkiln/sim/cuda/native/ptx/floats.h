// Floating-point arithmetic, comparisons and conversions. Approximate instructions are computed at
// full precision, which is within their stated error.
#pragma once
#include <fenv.h>

#include "form.h"
#include "narrow.h"

namespace oksim::ptx {

inline double decode(const Type& type, u64 bits) {
  if (type.bits == 64) return same_bits<double>(bits);
  if (type.bits == 32) return same_bits<float>(u32(bits & ~low_bits(23 - type.fraction_bits)));
  if (type.bits == 16) return widen(bits, type.exponent_bits);
  if (type.exponent_bits == 5) return widen(bits << 8, 5);
  // e4m3 has no infinity. Otherwise it is a half whose exponent is 8 too small.
  return (bits & 0x7f) == 0x7f ? NAN : 256 * widen((bits & 0x80) << 8 | (bits & 0x7f) << 7, 5);
}

// Every NaN becomes the one with all bits but the sign set.
inline u64 encode(const Type& type, double value, Rounding rounding = Rounding::kNearest,
                  bool saturates = false) {
  if (type.bits == 64) return same_bits<u64>(value);
  const int unused = type.bits - 1 - type.exponent_bits - type.fraction_bits;
  if (value != value) return low_bits(type.bits - 1) >> unused << unused;
  if (type.fraction_bits == 23 && rounding == Rounding::kNearest)
    return same_bits<u32>(float(value));
  u64 overflow =
      type.exponent_bits == 4 ? 0x7f : low_bits(type.exponent_bits) << type.fraction_bits;
  return oksim::encode(value, type.exponent_bits, type.fraction_bits, overflow, saturates, rounding)
         << unused;
}

inline u64 flushed(const Type& type, u64 bits) {
  bool is_subnormal =
      !(bits >> (type.bits - 1 - type.exponent_bits) & low_bits(type.exponent_bits));
  return is_subnormal ? bits & 1ull << (type.bits - 1) : bits;
}

inline double operand(const Form& f, const Type& type, u64 bits) {
  return decode(type, f.flushes ? flushed(type, bits) : bits);
}

inline u64 result(const Form& f, const Type& type, double value, bool saturates = false) {
  if (f.clamps) value = value > 0 ? std::min(value, 1.0) : 0;
  if (f.relu && value <= 0) value = 0;
  u64 bits = encode(type, value, f.rounding, saturates);
  return f.flushes ? flushed(type, bits) : bits;
}

// Computes in the host's hardware with another rounding mode.
template <class Compute>
double rounded(Rounding rounding, Compute compute) {
  if (rounding == Rounding::kNearest) return compute();
  fesetround(rounding == Rounding::kUp     ? FE_UPWARD
             : rounding == Rounding::kDown ? FE_DOWNWARD
                                           : FE_TOWARDZERO);
  volatile double value = compute();
  fesetround(FE_TONEAREST);
  return value;
}

// The sum, with its last bit set if it is inexact. Rounding that again rounds as if only once.
inline double sum_rounded_to_odd(double a, double b) {
  double sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  if (!std::isfinite(sum) || error == 0 || same_bits<u64>(sum) & 1) return sum;
  return nextafter(sum, error > 0 ? INFINITY : -INFINITY);
}

// The operands are volatile so that the arithmetic stays between the changes of rounding mode.
template <class Real>
Real basic(Word opcode, volatile Real a, volatile Real b, volatile Real c) {
  switch (opcode) {
    case "add"_w:
      return a + b;
    case "sub"_w:
      return a - b;
    case "mul"_w:
      return a * b;
    case "div"_w:
      return a / b;
    case "rcp"_w:
      return 1 / a;
    case "sqrt"_w:
      return std::sqrt(a);
    default:
      return std::fma(a, b, c);
  }
}

// -0 counts as less than +0, and a NaN loses unless `keeps_nan`.
inline double extreme(double a, double b, bool is_max, bool keeps_nan) {
  if (a != a || b != b) return keeps_nan ? NAN : a != a ? b : a;
  return (a == b ? !std::signbit(a) : a > b) == is_max ? a : b;
}

inline double calculate(const Form& f, double a, double b, double c) {
  switch (f.opcode()) {
    case "min"_w:
    case "max"_w:
      return extreme(a, b, f.opcode() == "max"_w, f.has("NaN"_w));
    case "abs"_w:
      return fabs(a);
    case "neg"_w:
      return -a;
    case "copysign"_w:
      return copysign(b, a);
    case "rsqrt"_w:
      return 1 / sqrt(a);
    case "ex2"_w:
      return exp2(a);
    case "lg2"_w:
      return log2(a);
    case "sin"_w:
      return sin(a);
    case "cos"_w:
      return cos(a);
    case "tanh"_w:
      return tanh(a);
  }
  if (f.type().bits == 16)
    return f.opcode() == "fma"_w ? sum_rounded_to_odd(a * b, c) : basic(f.opcode(), a, b, c);
  return rounded(f.rounding, [&]() -> double {
    return f.type().bits == 32 ? basic<float>(f.opcode(), a, b, c) : basic(f.opcode(), a, b, c);
  });
}

Register floating(Mnemonic mnemonic, Register a, Register b, Register c) {
  const Form& f = form_of(mnemonic);
  const Type& type = f.type();
  Register packed = 0;
  for (int i = 0; i < type.lanes; ++i) {
    auto value = [&](Register from) { return operand(f, type, type.lane(from, i)); };
    packed |= result(f, type, calculate(f, value(a), value(b), value(c))) << i * type.bits;
  }
  return packed;
}

Register testp(Mnemonic mnemonic, Register a) {
  const Form& f = form_of(mnemonic);
  double x = decode(f.type(), a);
  bool is_subnormal = x != 0 && flushed(f.type(), a) != a;
  switch (f.words[1]) {
    case "finite"_w:
      return std::isfinite(x);
    case "infinite"_w:
      return std::isinf(x);
    case "number"_w:
      return x == x;
    case "notanumber"_w:
      return x != x;
    case "subnormal"_w:
      return is_subnormal;
    default:
      return std::isfinite(x) && !is_subnormal;  // PTX counts zero as normal.
  }
}

template <class Number>
bool holds(const Form& f, Number a, Number b) {
  for (Word word : f.words) {
    switch (word) {
      case "eq"_w:
        return a == b;
      case "ne"_w:
        return a < b || a > b;
      case "lt"_w:
      case "lo"_w:
        return a < b;
      case "le"_w:
      case "ls"_w:
        return a <= b;
      case "gt"_w:
      case "hi"_w:
        return a > b;
      case "ge"_w:
      case "hs"_w:
        return a >= b;
      case "equ"_w:
        return !(a < b || a > b);
      case "neu"_w:
        return a != b;
      case "ltu"_w:
        return !(a >= b);
      case "leu"_w:
        return !(a > b);
      case "gtu"_w:
        return !(a <= b);
      case "geu"_w:
        return !(a < b);
      case "num"_w:
        return a == a && b == b;
      case "nan"_w:
        return a != a || b != b;
    }
  }
  return false;
}

// setp gives two predicates, and set gives 1.0 or all ones in each lane where the comparison holds.
Register compare(Mnemonic mnemonic, Register a, Register b, Register predicate) {
  const Form& f = form_of(mnemonic);
  const bool is_setp = f.opcode() == "setp"_w;
  const Type &to = f.type(), &from = f.types[!is_setp];
  auto test = [&](int i) {
    u64 x = from.lane(a, i), y = from.lane(b, i);
    return from.is_float() ? holds(f, operand(f, from, x), operand(f, from, y))
                           : holds(f, from.number(x), from.number(y));
  };
  auto combined = [&](bool value) -> Register {
    if (f.has("and"_w)) return value && predicate;
    return f.has("or"_w) ? value || predicate : value != (f.has("xor"_w) && predicate);
  };
  if (is_setp) return combined(test(0)) | combined(from.lanes == 2 ? test(1) : !test(0)) << 32;
  const int width = from.lanes == 2 ? 16 : to.bits;
  Register packed = 0, truth = to.is_float() ? encode(to, 1) : low_bits(width);
  for (int i = 0; i < from.lanes; ++i) packed |= combined(test(i)) * truth << i * width;
  return packed;
}

Register select(Mnemonic mnemonic, Register a, Register b, Register condition) {
  const Form& f = form_of(mnemonic);
  const Type& tested = f.types[1];
  if (f.opcode() == "selp"_w) return condition ? a : b;
  return (tested.is_float() ? decode(tested, condition) >= 0 : int(condition) >= 0) ? a : b;
}

inline double to_whole_number(double x, Rounding rounding) {
  return rounding == Rounding::kNearest ? rint(x)
         : rounding == Rounding::kUp    ? ceil(x)
         : rounding == Rounding::kDown  ? floor(x)
                                        : trunc(x);
}

inline u64 convert(const Form& f, const Type& to, const Type& from, u64 bits) {
  if (!from.is_float()) {
    __int128 number = from.number(bits);
    if (!to.is_float())
      return to.extended(f.clamps ? std::clamp(number, to.least(), to.most()) : number);
    volatile double high = double((long long)(number >> 32)) * 0x1p32, low = u32(number);
    return result(f, to,
                  to.bits == 64 ? rounded(f.rounding, [&] { return number ? high + low : 0; })
                                : sum_rounded_to_odd(high, low));
  }
  // ftz applies only to a side that is f32.
  double x = from.bits == 32 ? operand(f, from, bits) : decode(from, bits);
  if (f.to_whole) x = to_whole_number(x, f.rounding);
  if (!to.is_float()) {
    if (x != x) return from.bits == 64 || to.bits == 64 ? to.extended(1ull << (to.bits - 1)) : 0;
    return x >= double(to.most()) ? to.most() : x <= double(to.least()) ? to.least() : __int128(x);
  }
  if (f.has("rna"_w)) x *= 1 + 0x1p-40;  // A tie now rounds away from zero.
  if (f.flushes && to.bits != 32 && !f.clamps) return encode(to, x, f.rounding);
  return result(f, to, x, f.has("satfinite"_w));
}

// Of two sources, the first goes to the upper half.
Register cvt(Mnemonic mnemonic, Register a, Register b) {
  const Form& f = form_of(mnemonic);
  const Type &to = f.types[0], &from = f.types[1];
  if (to.lanes == 1) return convert(f, to, from, from.lane(a, 0));
  u64 upper = from.lane(a, from.lanes - 1), lower = from.lane(from.lanes == 2 ? a : b, 0);
  return convert(f, to, from, upper) << to.bits | convert(f, to, from, lower);
}

}  // namespace oksim::ptx
