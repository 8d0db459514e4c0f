// Gated linear units. `first` and `second` are the two halves of the input, or the two inputs.
//
// One kernel reads both and writes the product, where PyTorch writes the activation out and reads
// it back. The gradient recomputes the activation, since arithmetic is cheaper than memory.
#pragma once
#include "elementary.h"

namespace ok {

template <class T, class W = Wide<T>>
struct Swiglu {
  OK_INLINE void operator()(W& y, W first, W second) const {
    y = first * sigmoid<T>(first) * second;
  }
};

template <class T, class W = Wide<T>>
struct SwigluGrad {
  OK_INLINE void operator()(W& d_first, W& d_second, W dy, W first, W second) const {
    W s = sigmoid<T>(first);
    d_first = dy * (second * (s * (1 + first * (1 - s))));
    d_second = dy * (first * s);
  }
};

// The next layer's gradient needs y. Writing it again here spares keeping it all the while.
template <class T, class W = Wide<T>>
struct SwigluGradAndResult {
  OK_INLINE void operator()(W& d_first, W& d_second, W& y, W dy, W first, W second) const {
    SwigluGrad<T>()(d_first, d_second, dy, first, second);
    Swiglu<T>()(y, first, second);
  }
};

template <class T, class W = Wide<T>>
struct Geglu {
  OK_INLINE void operator()(W& y, W first, W second) const {
    y = first * (second * Normal<W>(second).probability);
  }
};

template <class T, class W = Wide<T>>
struct GegluGrad {
  OK_INLINE void operator()(W& d_first, W& d_second, W dy, W first, W second) const {
    Normal<W> normal(second);
    d_first = dy * (second * normal.probability);
    d_second = dy * (first * (normal.probability + second * normal.density));
  }
};

}  // namespace ok
