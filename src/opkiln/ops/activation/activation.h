// Activations and their gradients. Each comparison is written so that NaN passes through.
#pragma once
#include "elementary.h"

namespace ok {

template <class T, class W = Wide<T>>
struct Relu {
  OK_INLINE void operator()(W& y, W x) const { y = x < 0 ? 0 : x; }
};

template <class T, class W = Wide<T>>
struct ReluGrad {
  OK_INLINE void operator()(W& dx, W dy, W y) const { dx = y <= 0 ? 0 : dy; }
};

template <class T, class W = Wide<T>>
struct LeakyRelu {
  W slope;
  OK_INLINE void operator()(W& y, W x) const { y = x > 0 ? x : x * slope; }
};

template <class T, class W = Wide<T>>
struct LeakyReluGrad {
  W slope;
  OK_INLINE void operator()(W& dx, W dy, W x) const { dx = x > 0 ? dy : dy * slope; }
};

template <class T, class W = Wide<T>>
struct Sigmoid {
  OK_INLINE void operator()(W& y, W x) const { y = sigmoid<T>(x); }
};

template <class T, class W = Wide<T>>
struct SigmoidGrad {
  OK_INLINE void operator()(W& dx, W dy, W y) const { dx = dy * (y * (1 - y)); }
};

template <class T, class W = Wide<T>>
struct Silu {
  OK_INLINE void operator()(W& y, W x) const { y = x * sigmoid<T>(x); }
};

template <class T, class W = Wide<T>>
struct SiluGrad {
  OK_INLINE void operator()(W& dx, W dy, W x) const {
    W s = sigmoid<T>(x);
    dx = dy * (s * (1 + x * (1 - s)));
  }
};

// Where low > high the result is high, and a NaN bound makes every result NaN, as in PyTorch.
template <class T, class W = Wide<T>>
struct Clip {
  W low, high;
  OK_INLINE void operator()(W& y, W x) const {
    W raised = (x < low) | (low != low) ? low : x;
    y = (raised > high) | (high != high) ? high : raised;
  }
};

template <class T, class W = Wide<T>>
struct ClipGrad {
  W low, high;
  OK_INLINE void operator()(W& dx, W dy, W x) const { dx = (x >= low) & (x <= high) ? dy : 0; }
};

template <class T, class W = Wide<T>>
struct GeluGrad {
  OK_INLINE void operator()(W& dx, W dy, W x) const {
    Normal<W> normal(x);
    dx = dy * (normal.probability + x * normal.density);
  }
};

}  // namespace ok
