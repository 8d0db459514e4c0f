// Functors over whole pixels. The loop moves a pixel's channels together, in wide accesses.
#pragma once
#include "numeric.h"

namespace ok {

// 255 - v flips every bit of a byte, so one XOR inverts the three colours and keeps alpha.
struct InvertColors {
  using Pixel = Array<u8, 4>;
  OK_INLINE void operator()(Pixel& inverted, Pixel rgba) const {
    inverted = bit_cast<Pixel>(bit_cast<u32>(rgba) ^ 0x00ffffff);
  }
};

constexpr double kRed = 0.299, kGreen = 0.587, kBlue = 0.114;

template <class T, class W = Wide<T>>
struct Grayscale {
  OK_INLINE void operator()(W& gray, const Array<W, 3>& rgb) const {
    gray = W(kRed) * rgb[0] + W(kGreen) * rgb[1] + W(kBlue) * rgb[2];
  }
};

template <class T, class W = Wide<T>>
struct GrayscaleGrad {
  OK_INLINE void operator()(Array<W, 3>& d_rgb, W d_gray) const {
    d_rgb[0] = W(kRed) * d_gray;
    d_rgb[1] = W(kGreen) * d_gray;
    d_rgb[2] = W(kBlue) * d_gray;
  }
};

}  // namespace ok
