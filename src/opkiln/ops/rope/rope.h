// rope and its gradients on one pair. Each tensor gives two values: 1 is a's side, and 2 is b's.
//
// One kernel reads x and writes the result, where PyTorch makes a turned copy and two products.
#pragma once
#include "numeric.h"

namespace ok {

template <class W>
struct Rope {
  template <class Y>
  OK_INLINE void operator()(Y& y1, Y& y2, W a, W b, W cos1, W cos2, W sin1, W sin2) const {
    y1 = a * cos1 - b * sin1;
    y2 = b * cos2 + a * sin2;
  }
};

template <class W>
struct RopeGrad {
  template <class Y>
  OK_INLINE void operator()(Y& da, Y& db, W g1, W g2, W cos1, W cos2, W sin1, W sin2) const {
    da = g1 * cos1 + g2 * sin2;
    db = g2 * cos2 - g1 * sin1;
  }
};

// These are the terms of the tables' gradients, which are then summed.
template <class W>
struct RopeGradTables {
  OK_INLINE void operator()(W& cos1, W& cos2, W& sin1, W& sin2, W g1, W g2, W a, W b) const {
    cos1 = g1 * a, cos2 = g2 * b;
    sin1 = g1 * -b, sin2 = g2 * a;
  }
};

// Interleaved pairs lie side by side, so each tensor is one operand with two channels.
template <class F>
struct OnPairs {
  template <class A, class B, class C, class D>
  OK_INLINE void operator()(A&& a, B&& b, C&& c, D&& d) const {
    F{}(a[0], a[1], b[0], b[1], c[0], c[1], d[0], d[1]);
  }
};

// For the columns that are not turned. Their dtype may change.
struct PassThrough {
  template <class Y, class X> OK_INLINE void operator()(Y& y, X x) const { y = x; }
};

}  // namespace ok
