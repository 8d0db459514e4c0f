// y[i] = the sum over j of x[i + j - padding] h[j], for each row of a batch. correlation.py builds
// it.
//
// For the signal's gradient, x is the incoming gradient between taps - 1 zeros and h is the kernel
// backwards. For the kernel's gradient, h is the incoming gradient and the rows are summed too.
#pragma once
#include "indexing.h"

namespace ok {

template <class T, class Batch>
struct Correlation {
  using Stored = T;
  using W = Wide<T>;
  using Index = typename Batch::Index;

  T* y;
  const T *x, *h;
  Batch batch;  // strides of y, x and h
  Index outputs, samples, taps, padding, y_step, x_step, h_step, h_start;

  struct Row {
    T* y;
    const T *x, *h;
    Index samples, padding, y_step, x_step, h_step;
    OK_INLINE W sample(Index i) const {
      T stored = {};
      if (i >= padding && i - padding < samples) stored = x[(i - padding) * x_step];
      return widen(stored);
    }
    OK_INLINE W tap(Index j) const { return widen(h[j * h_step]); }
    OK_INLINE void set(Index i, W value) const { y[i * y_step] = narrow<T>(value); }

    // The definition. Padding is left out, so that it cannot make NaN of an infinite tap.
    template <class Sum = W>
    OK_INLINE W output(Index i, Index taps) const {
      Sum sum = 0;
      for (Index j = larger<Index>(0, padding - i); j < smaller(taps, samples + padding - i); ++j) {
        sum += Sum(widen(x[(i + j - padding) * x_step])) * tap(j);
      }
      return sum;
    }

    // For a sum that took the padding in as zeros.
    OK_INLINE bool may_be_spoiled(Index i, Index taps, W sum) const {
      return sum != sum && (i < padding || i - padding > samples - taps);
    }
  };

  OK_INLINE Row operator[](Index position) const {
    auto at = batch.offsets(position);
    return {y + at[0], x + at[1], h + at[2] + h_start, samples, padding, y_step, x_step, h_step};
  }
};

}  // namespace ok
