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

template <class T, class W = Wide<T>>
struct Gelu {
  OK_INLINE void operator()(W& y, W x) const { y = x * normal_probability<T>(x); }
};

template <class T, class W = Wide<T>>
struct GeluGrad {
  OK_INLINE void operator()(W& dx, W dy, W x) const {
    Normal<W> normal(x);
    dx = dy * (normal.probability + x * normal.density);
  }
};

// The approximation is x (1 + tanh(z)) / 2, where z = sqrt(2 / pi) (x + 0.044715 x^3). That equals
// x sigmoid(2 z), which is cheaper and does not cancel where x is negative.
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = 0.044715 * kGeluLinear;

template <class T, class W = Wide<T>>
struct GeluTanh {
  static OK_INLINE W gate(W x) { return sigmoid<T>(x * (W(kGeluLinear) + W(kGeluCubic) * x * x)); }
  OK_INLINE void operator()(W& y, W x) const { y = x * gate(x); }
};

template <class T, class W = Wide<T>>
struct GeluGradTanh {
  OK_INLINE void operator()(W& dx, W dy, W x) const {
    // For a large x, `bump` is 0. It is multiplied first, so that it never meets an infinite x^2.
    W s = GeluTanh<T>::gate(x), bump = x * (s * (1 - s));
    dx = dy * (s + W(kGeluLinear) * bump + W(3 * kGeluCubic) * (bump * x * x));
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

}  // namespace ok
