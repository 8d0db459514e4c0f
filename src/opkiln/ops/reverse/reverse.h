// Reversing in place: one step holds both ends of a pair, so neither is overwritten unread.
#pragma once
#include "numeric.h"

namespace ok {

struct Swap {
  template <class T>
  OK_INLINE void operator()(T& new_front, T& new_back, T front, T back) const {
    new_front = back;
    new_back = front;
  }
};

}  // namespace ok
