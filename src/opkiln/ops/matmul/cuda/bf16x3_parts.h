// A float as the sum of three bfloat16 values, for bf16x3.cu. Only below 2^-110 is a bit lost.
#pragma once
#include "numeric.h"

namespace ok {

struct SplitInThree {
  OK_INLINE void operator()(float& high, float& middle, float& low, float x) const {
    high = widen(narrow<bf16>(x));
    middle = widen(narrow<bf16>(x - high));
    low = x - high - middle;
  }
};

}  // namespace ok
