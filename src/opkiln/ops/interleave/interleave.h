// The output is read as pairs, so that it is written in whole vectors and not every other element.
#pragma once
#include "numeric.h"

namespace ok {

struct Interleave {
  template <class T>
  OK_INLINE void operator()(Array<T, 2>& pair, T a, T b) const {
    pair[0] = a;
    pair[1] = b;
  }
};

}  // namespace ok
