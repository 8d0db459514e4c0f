// Addition. Each input is read in its own dtype and promoted to the result's dtype T.
#pragma once
#include "numeric.h"

namespace ok {

template <class T>
struct Add {
  template <class A, class B>
  OK_INLINE void operator()(Wide<T>& y, A a, B b) const {
    y = promote<T>(a) + promote<T>(b);
  }
};

template <class T, class Number>
struct AddNumber {
  Number b;
  template <class A>
  OK_INLINE void operator()(Wide<T>& y, A a) const {
    y = promote<T>(a) + Wide<T>(b);
  }
};

}  // namespace ok
