// half and bfloat16 to and from wider floats. They differ only in how many bits are the exponent.
#pragma once
#include <math.h>

#include <algorithm>

#include "basics.h"
#include "opkiln_sim/sixteen_bits.h"

namespace oksim {

// Rounds a number to a float of any width. `overflow` is the first code past the largest finite
// value. That code is infinity, and with `saturates` the result is never that.
inline u64 encode(double value, int exponent_bits, int fraction_bits, u64 overflow, bool saturates,
                  Rounding rounding) {
  const int least_exponent = 2 - (1 << (exponent_bits - 1));
  u64 bits;
  memcpy(&bits, &value, sizeof bits);
  const u64 sign = bits >> 63 << (exponent_bits + fraction_bits);
  const int biased = bits >> 52 & 0x7ff, exponent = std::max(biased - 1023, least_exponent);
  if (biased == 0x7ff) return sign | (overflow - saturates);

  // Drop the digits that do not fit: more of them for a subnormal result.
  u64 digits = (bits & ((1ull << 52) - 1)) | u64(biased != 0) << 52;
  int dropped = std::min(52 - fraction_bits + exponent - (biased - 1023), 63);
  u64 kept = digits >> dropped, rest = digits - (kept << dropped), half = 1ull << (dropped - 1);
  bool outward = rounding == (sign ? Rounding::kDown : Rounding::kUp);
  kept += rounding == Rounding::kNearest ? rest + (kept & 1) > half : outward && rest;
  // The leading digit, and a carry out of the fraction, both add to the exponent.
  u64 result = (u64(exponent - least_exponent) << fraction_bits) + kept;
  saturates |= !outward && rounding != Rounding::kNearest;
  return sign | std::min(result, overflow - saturates);
}

unsigned short narrow(double value, int exponent_bits, Rounding rounding) {
  const int fraction_bits = 15 - exponent_bits;
  const u64 infinity = ((1 << exponent_bits) - 1) << fraction_bits;
  return value != value ? 0x7fff
                        : encode(value, exponent_bits, fraction_bits, infinity, false, rounding);
}

float widen(unsigned short bits, int exponent_bits) {
  u32 wide = u32(bits & 0x7fff) << (8 + exponent_bits);
  float value;
  memcpy(&value, &wide, sizeof value);
  if (exponent_bits == 5)
    value = wide < 0x0f800000 ? value * 0x1p112f : wide == 0x0f800000 ? INFINITY : NAN;
  return bits & 0x8000 ? -value : value;
}

}  // namespace oksim
