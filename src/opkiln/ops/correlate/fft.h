// What the FFT correlations of the GPU and the CPU share.
//
// Overlap-save: the circular correlation of kPoints samples with the kernel is right in its first
// `hop` outputs. Two stretches of the signal ride in one transform, as its real and imaginary
// parts. A kernel longer than half of kPoints is cut into sections, whose spectra add up.
//
// An FFT's error follows the loudest output of its transform, and one NaN spoils them all. So the
// magnitudes |x| and |h| go through the same pipeline. That gives each output the size of its own
// terms, and an output whose terms are too small beside the loudest is summed directly instead.
#pragma once
#include "elementary.h"

namespace ok {

constexpr int kPoints = 4096;  // three passes of radix 16

struct Sections {
  int count, taps, hop;
  OK_INLINE explicit Sections(int all_taps)
      : count(ceil_div(all_taps, kPoints / 2 + 1)),
        taps(ceil_div(all_taps, count)),
        hop(kPoints + 1 - taps) {}
};

// The least size of an output's terms that may stand beside `loudest`. A direct sum of few taps is
// more accurate, and so sets a higher bar. Nothing passes near NaN or infinity, nor if the outputs,
// the kernel or the signal are near underflow. `gain` is the sum of |h|.
template <class W>
OK_INLINE W quietest_trusted(W loudest, W gain, int taps) {
  constexpr W kTiny = 1e-20;
  bool safe = loudest > kTiny && gain > kTiny && loudest > kTiny * gain && loudest < infinity<W>();
  return safe ? loudest * larger(W(1) / 64, W(16) / (32 + taps)) : infinity<W>() - infinity<W>();
}

// V is a number or a SIMD vector, and S a number.
template <class V, class S>
OK_INLINE Complex<V> times(Complex<V> a, Complex<S> b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

template <class V>
OK_INLINE void dft4(Complex<V>& a, Complex<V>& b, Complex<V>& c, Complex<V>& d) {
  Complex<V> sum = a + c, difference = a - c, odd_sum = b + d, odd = b - d;
  Complex<V> turned = {odd.imag, -odd.real};  // times -i
  a = sum + odd_sum;
  b = difference + turned;
  c = sum - odd_sum;
  d = difference - turned;
}

// The transform of 16 points, as 4 x 4.
template <class S, class V>
OK_INLINE void dft16(Complex<V> (&z)[16]) {
  constexpr S kCos = 0.92387953251128674, kSin = 0.38268343236508977, kHalf = 0.70710678118654752;
  dft4(z[0], z[4], z[8], z[12]);
  dft4(z[1], z[5], z[9], z[13]);
  dft4(z[2], z[6], z[10], z[14]);
  dft4(z[3], z[7], z[11], z[15]);
  // z[4 k + n] turns by n k sixteenths of a circle.
  using Turn = Complex<S>;
  z[5] = times(z[5], Turn{kCos, -kSin});
  z[6] = times(z[6], Turn{kHalf, -kHalf});
  z[7] = times(z[7], Turn{kSin, -kCos});
  z[9] = times(z[9], Turn{kHalf, -kHalf});
  z[10] = {z[10].imag, -z[10].real};
  z[11] = times(z[11], Turn{-kHalf, -kHalf});
  z[13] = times(z[13], Turn{kSin, -kCos});
  z[14] = times(z[14], Turn{-kHalf, -kHalf});
  z[15] = times(z[15], Turn{-kCos, kSin});
  dft4(z[0], z[1], z[2], z[3]);
  dft4(z[4], z[5], z[6], z[7]);
  dft4(z[8], z[9], z[10], z[11]);
  dft4(z[12], z[13], z[14], z[15]);
  auto swap = [&](int i, int j) {
    Complex<V> held = z[i];
    z[i] = z[j];
    z[j] = held;
  };
  swap(1, 4), swap(2, 8), swap(3, 12), swap(6, 9), swap(7, 13), swap(11, 14);
}

}  // namespace ok
