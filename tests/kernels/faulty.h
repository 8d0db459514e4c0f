// Squares and their gradients, right and wrong, for the tests of the checker.
#pragma once
#include "numeric.h"

namespace ok {

template <class T> struct Right {
  OK_INLINE void operator()(T& y, T x) const { y = x * x; }
};
template <class T> struct TooLarge {
  OK_INLINE void operator()(T& y, T x) const { y = x * x * 1.001f; }
};
template <class T> struct RightGrad {
  OK_INLINE void operator()(T& dx, T dy, T x) const { dx = 2 * x * dy; }
};
template <class T> struct HalfGrad {
  OK_INLINE void operator()(T& dx, T dy, T x) const { dx = x * dy; }
};

enum class Fault { kSkipsTail, kOverruns, kWritesInput };

template <Fault kFault>
void square(float* y, float* x, i64 n) {
  for (i64 i = 0; i < (kFault == Fault::kSkipsTail ? n / 4 * 4 : n); ++i) y[i] = x[i] * x[i];
  if (kFault == Fault::kOverruns) y[n] = 0;
  if (kFault == Fault::kWritesInput) x[0] = -x[0];
}

// Each input into the output of the same number, for an operator over lists.
void copy_floats(float* y, const float* x, i64 n) {
  for (i64 i = 0; i < n; ++i) y[i] = x[i];
}

}  // namespace ok
