// A loop widens what it loads and rounds what it stores, so a cast has nothing more to do.
#pragma once
#include "operand.h"

namespace ok {

struct Cast {
  OK_INLINE void operator()(float& y, float x) const { y = x; }
};

}  // namespace ok
