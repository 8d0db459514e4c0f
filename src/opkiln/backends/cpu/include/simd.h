// What lets plain loops become SIMD code: dense runs of wide values, and sums kept in lanes.
//
// A kernel asks for a run of a strided tensor. It gets the tensor's own memory where that is
// already dense and wide, and a small converted copy in the L1 cache otherwise.
#pragma once
#include "numeric.h"

// Promises that the next loop's iterations are independent.
#ifdef __clang__
#define OK_SIMD _Pragma("clang loop vectorize(assume_safety)")
#else
#define OK_SIMD _Pragma("GCC ivdep")
#endif

namespace ok {

#if defined(__AVX512F__)
constexpr int kSimdBytes = 64;
#elif defined(__AVX__)
constexpr int kSimdBytes = 32;
#else
constexpr int kSimdBytes = 16;
#endif

template <class T, int N>
struct SimdOf { typedef T Type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N = kSimdBytes / sizeof(T)> using Simd = typename SimdOf<T, N>::Type;

template <class V>
OK_INLINE V load_simd(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
OK_INLINE void store_simd(void* to, V value) { __builtin_memcpy(to, &value, sizeof(V)); }

template <class T>
OK_INLINE void widen_run(Wide<T>* to, const T* from, i64 n) {
  i64 i = 0;
#ifdef __F16C__  // compilers do not find this instruction by themselves
  if constexpr (kSame<T, f16>) {
    for (Simd<float, 8> wide; i + 8 <= n; i += 8) {
      asm("vcvtph2ps %1, %0" : "=x"(wide) : "x"(load_simd<Simd<u16, 8>>(from + i)));
      store_simd(to + i, wide);
    }
    for (int rest = 0; rest < 7 && i < n; ++rest, ++i) to[i] = widen(from[i]);
    return;
  }
#endif
  OK_SIMD for (; i < n; ++i) to[i] = widen(from[i]);
}

template <class T>
OK_INLINE void narrow_run(T* to, const Wide<T>* from, i64 n) {
  i64 i = 0;
#ifdef __F16C__
  if constexpr (kSame<T, f16>) {
    for (Simd<u16, 8> half; i + 8 <= n; i += 8) {
      asm("vcvtps2ph $0, %1, %0" : "=x"(half) : "x"(load_simd<Simd<float, 8>>(from + i)));
      store_simd(to + i, half);
    }
    for (int rest = 0; rest < 7 && i < n; ++rest, ++i) to[i] = narrow<T>(from[i]);
    return;
  }
#endif
  OK_SIMD for (; i < n; ++i) to[i] = narrow<T>(from[i]);
}

// from[0], from[step], ... as n dense wide values: in place if they are that, else in `buffer`.
template <class T>
__attribute__((noinline)) void gather(Wide<T>* buffer, const T* from, i64 step, i64 n) {
  if (step == 1) {
    widen_run(buffer, from, n);
  } else if (step == 0) {
    Wide<T> value = widen(*from);
    for (i64 i = 0; i < n; ++i) buffer[i] = value;
  } else if (step == -1) {
    OK_SIMD for (i64 i = 0; i < n; ++i) buffer[i] = widen(from[-i]);
  } else {
    for (i64 i = 0; i < n; ++i) buffer[i] = widen(from[i * step]);
  }
}

template <class T>
__attribute__((noinline)) void scatter(T* to, i64 step, const Wide<T>* buffer, i64 n) {
  if (step == 1) {
    narrow_run(to, buffer, n);
  } else if (step == -1) {
    OK_SIMD for (i64 i = 0; i < n; ++i) to[-i] = narrow<T>(buffer[i]);
  } else {
    for (i64 i = 0; i < n; ++i) to[i * step] = narrow<T>(buffer[i]);
  }
}

template <class T> OK_INLINE bool is_direct(i64 step) { return kSame<T, Wide<T>> && step == 1; }

// n values of a tensor to read.
template <class T>
OK_INLINE const Wide<T>* read_run(const T* from, i64 step, i64 n, Wide<T>* buffer) {
  if (is_direct<T>(step)) return reinterpret_cast<const Wide<T>*>(from);
  gather(buffer, from, step, n);
  return buffer;
}

// Writes value(i) to to[i * step] for i below n.
template <class T, class Value>
OK_INLINE void write_run(T* to, i64 step, i64 n, Wide<T>* buffer, Value value) {
  Wide<T>* run = is_direct<T>(step) ? reinterpret_cast<Wide<T>*>(to) : buffer;
  OK_SIMD for (i64 i = 0; i < n; ++i) run[i] = value(i);
  if (run == buffer) scatter(to, step, buffer, n);
}

// Combines value(0), ..., value(n - 1). A compiler may not reorder floating-point sums, so the
// independent lanes are spelled out; they also make the sum more accurate than a single chain.
template <class T, class Value, class Combine>
OK_INLINE T fold(i64 n, T identity, Value value, Combine combine) {
  constexpr int kLanes = larger<int>(1, kSimdBytes / sizeof(T));
  constexpr int kChains = 4;  // enough to hide an addition's latency
  T lanes[kChains * kLanes];
  for (T& lane : lanes) lane = identity;
  i64 i = 0;
  for (; i + kChains * kLanes <= n; i += kChains * kLanes) {
    OK_SIMD for (int l = 0; l < kChains * kLanes; ++l) lanes[l] = combine(lanes[l], value(i + l));
  }
  OK_SIMD for (int l = 0; l < n - i; ++l) lanes[l] = combine(lanes[l], value(i + l));
#pragma GCC unroll 8
  for (int half = kChains * kLanes / 2; half > 0; half /= 2) {
    OK_SIMD for (int l = 0; l < half; ++l) lanes[l] = combine(lanes[l], lanes[l + half]);
  }
  return lanes[0];
}

}  // namespace ok
