// Tests whether sizes are of a plan's class, and computes the plan's numbers for them.
// core/symbolic.py records these instructions, and has the same evaluator in Python.
#pragma once
#include <stdint.h>

namespace ok {

using Wide = __int128;
constexpr int kMostRegisters = 8192;

enum Operation : int32_t {
  kInput,
  kConstant,
  kAdd,
  kSubtract,
  kMultiply,
  kFloorDivide,
  kModulo,
  kAnd,
  kOr,
  kShiftLeft,
  kGcd,
  kBitLength,
};

struct __attribute__((packed)) Instruction {
  Wide low, high;
  Operation operation;
  int32_t a, b;
};

// Rounds down, as Python does. A division in 32 bits is several times as quick as one in 128.
inline Wide floor_divide(Wide a, Wide b) {
  Wide quotient = a == int32_t(a) && b == int32_t(b) && b > 0 ? int32_t(a) / int32_t(b) : a / b;
  return quotient - (quotient * b != a && (a < 0) != (b < 0));
}

inline Wide magnitude(Wide a) { return a < 0 ? -a : a; }

inline Wide gcd(Wide a, Wide b) { return b ? gcd(b, a - floor_divide(a, b) * b) : magnitude(a); }

inline int bit_length(Wide a) {
  uint64_t low = magnitude(a), high = magnitude(a) >> 64;
  return high ? 128 - __builtin_clzll(high) : low ? 64 - __builtin_clzll(low) : 0;
}

// Fills `registers`, or returns false as soon as one leaves its bounds.
inline bool evaluate(const Instruction* code, int count, const int64_t* sizes, Wide* registers) {
  for (int i = 0; i < count; ++i) {
    const Instruction& each = code[i];
    Wide a = registers[each.a], b = registers[each.b], value = 0;
    if (b == 0 && (each.operation == kFloorDivide || each.operation == kModulo)) return false;
    if (each.operation == kShiftLeft && (b < 0 || b > 126)) return false;
    switch (each.operation) {
      case kInput:
        value = sizes[each.a];
        break;
      case kConstant:
        value = each.low;
        break;
      case kAdd:
        value = a + b;
        break;
      case kSubtract:
        value = a - b;
        break;
      case kMultiply:
        value = a * b;
        break;
      case kFloorDivide:
        value = floor_divide(a, b);
        break;
      case kModulo:
        value = a - floor_divide(a, b) * b;
        break;
      case kAnd:
        value = a & b;
        break;
      case kOr:
        value = a | b;
        break;
      case kShiftLeft:
        value = a * (Wide(1) << b);
        break;
      case kGcd:
        value = gcd(a, b);
        break;
      case kBitLength:
        value = bit_length(a);
        break;
    }
    if (value < each.low || value > each.high) return false;
    registers[i] = value;
  }
  return true;
}

}  // namespace ok
