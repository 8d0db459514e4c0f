// What the kernels of a decoding step do to single values: rounding, and the norm.
#pragma once
#include "collective.cuh"
#include "elementary.h"
#include "vector.cuh"

namespace ok {

template <class T> constexpr int kRun = 16 / sizeof(T);
template <class T> using Run = Vector<T, kRun<T>>;

// Returns x as a tensor of T would hold it.
template <class T>
OK_INLINE float rounded(float x) {
  return widen(narrow<T>(x));
}

// Starts to bring whole vectors as far as the L2 cache. It does nothing before sm_90.
OK_INLINE void prefetch_bytes(const void* start, int bytes) {
#if OK_PTX >= 900
  if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

struct Moments {
  float mean, scale;
};

// RMSNorm, or LayerNorm if `is_centered`. There is no norm if `weight` is null.
template <class T>
struct Norm {
  const T *weight, *bias;
  float eps, offset;  // The offset is added to the weight, for models that store it less 1.
  int is_centered;

  // Streaming the layers' weights has pushed these out of the L2 cache since the last step.
  OK_INLINE void prefetch(int size) const {
    if (threadIdx.x == 0 && weight) prefetch_bytes(weight, size * sizeof(T));
    if (threadIdx.x == 0 && bias) prefetch_bytes(bias, size * sizeof(T));
  }

  OK_INLINE float applied(float x, Moments moments, float gain) const {
    return (x - moments.mean) * moments.scale * (gain + offset);
  }

  // x is the run of a row that starts at column k.
  OK_INLINE Run<T> applied(Run<T> x, Moments moments, int k) const {
    auto values = x.unpack(), gains = Run<T>::load(weight + k).unpack();
#pragma unroll
    for (int e = 0; e < kRun<T>; ++e) values[e] = applied(values[e], moments, gains[e]);
    return Run<T>::pack(bias ? values + Run<T>::load(bias + k).unpack() : values);
  }
};

// A warp finds a row's mean and scale, with kUnroll loads in flight.
template <int kUnroll, class T>
OK_INLINE Moments moments_of(const T* row, int size, const Norm<T>& norm) {
  constexpr int kStep = kWarp * kRun<T>;
  auto mean_of = [&](auto term) {
    float sums[kUnroll] = {};
#pragma unroll 1
    for (int k = threadIdx.x % kWarp * kRun<T>; k < size; k += kUnroll * kStep) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        auto values = Run<T>::load(row + smaller(k + u * kStep, size - kRun<T>)).unpack();
        float sum = 0;
#pragma unroll
        for (float value : values.at) sum += term(value);
        sums[u] += k + u * kStep < size ? sum : 0;
      }
    }
#pragma unroll
    for (int u = 1; u < kUnroll; ++u) sums[0] += sums[u];
    return Combining<Plus>::across<kWarp>(sums[0]) / size;
  };
  float mean = norm.is_centered ? mean_of([](float x) { return x; }) : 0;
  return {mean, inverse_root(mean_of([&](float x) { return (x - mean) * (x - mean); }) + norm.eps)};
}

}  // namespace ok
