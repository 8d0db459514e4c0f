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

// Narrow loads keep memory busy only with help. Loads of a whole cache line need less, and too much
// of it slows them down.
constexpr bool kLoadsWholeLines = kSimdBytes == 64;

template <int kBytesAhead, bool kWillWrite = false>
OK_INLINE void prefetch(const void* at) {
  __builtin_prefetch(static_cast<const char*>(at) + kBytesAhead, kWillWrite);
}

template <class T, int N>
struct SimdOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kSimdBytes / sizeof(T)> using Simd = typename SimdOf<T, N>::Type;

template <class V>
OK_INLINE V load_simd(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
OK_INLINE void store_simd(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

// Conversions of 16-bit floats, eight at a time. Compilers do not find these instructions alone.
template <class T>
OK_INLINE void widen_run(Wide<T>* to, const T* from, i64 n) {
  i64 i = 0;
#if defined(__F16C__) && defined(__AVX2__)
  if constexpr (!kSame<T, Wide<T>>) {
    for (Simd<u32, 8> wide; i < n / 8 * 8; i += 8) {
      auto halves = load_simd<Simd<u16, 8>>(from + i);
      if constexpr (kSame<T, f16>) {
        asm("vcvtph2ps %1, %0" : "=x"(wide) : "xm"(halves));
      } else {
        asm("vpmovzxwd %1, %0" : "=x"(wide) : "xm"(halves));
        wide <<= 16;
      }
      store_simd(to + i, wide);
    }
    for (i64 rest = 0; rest < n % 8; ++rest) to[i + rest] = widen(from[i + rest]);
    return;
  }
#endif
  OK_SIMD for (; i < n; ++i) to[i] = widen(from[i]);
}

template <class T>
OK_INLINE void narrow_run(T* to, const Wide<T>* from, i64 n) {
  i64 i = 0;
#if defined(__F16C__) && defined(__AVX2__)
  if constexpr (kSame<T, f16>) {
    for (Simd<u16, 8> halves; i < n / 8 * 8; i += 8) {
      asm("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(load_simd<Simd<float, 8>>(from + i)));
      store_simd(to + i, halves);
    }
    for (i64 rest = 0; rest < n % 8; ++rest) to[i + rest] = narrow<T>(from[i + rest]);
    return;
  }
#endif
  OK_SIMD for (; i < n; ++i) to[i] = narrow<T>(from[i]);
}

// to[i * to_step] = from[i * from_step], with the steps that SIMD can do spelled out.
template <class T>
__attribute__((noinline)) void copy_run(T* to, i64 to_step, const T* from, i64 from_step, i64 n) {
  if (to_step == 1 && from_step == 1) {
    __builtin_memmove(to, from, n * sizeof(T));
  } else if (to_step == 1 && from_step == 0) {
    T value = *from;
    for (i64 i = 0; i < n; ++i) to[i] = value;
  } else if (to_step == 1 && from_step == -1) {
    OK_SIMD for (i64 i = 0; i < n; ++i) to[i] = from[-i];
  } else if (to_step == -1 && from_step == 1) {
    OK_SIMD for (i64 i = 0; i < n; ++i) to[-i] = from[i];
  } else {
    for (i64 i = 0; i < n; ++i) to[i * to_step] = from[i * from_step];
  }
}

template <class T>
__attribute__((noinline)) void gather(Wide<T>* buffer, const T* from, i64 step, i64 n) {
  if (step == 1) {
    widen_run(buffer, from, n);
  } else if (step == 0 && n > 0) {
    Wide<T> value = widen(*from);
    for (i64 i = 0; i < n; ++i) buffer[i] = value;
  } else {
    for (i64 i = 0; i < n; ++i) buffer[i] = widen(from[i * step]);
  }
}

template <class T>
__attribute__((noinline)) void scatter(T* to, i64 step, const Wide<T>* buffer, i64 n) {
  if (step == 1) {
    narrow_run(to, buffer, n);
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

template <class T, int N, class Combine>
OK_INLINE T fold_lanes(Simd<T, N> lanes, Combine combine) {
  if constexpr (N == 2) {
    return combine(T(lanes[0]), T(lanes[1]));
  } else {
    auto halves = bit_cast<Array<Simd<T, N / 2>, 2>>(lanes);
    return fold_lanes<T, N / 2>(combine(halves[0], halves[1]), combine);
  }
}

// What `from` points to, as the type of `like`: one value, or a register full.
template <class V, class T>
OK_INLINE V load_like(V like, const T* from) {
  if constexpr (kIsComplex<V> || sizeof(V) < kSimdBytes) {
    return V(*from);
  } else {
    using Lane = If<kSame<T, bool>, u8, T>;
    return __builtin_convertvector(load_simd<Simd<Lane, sizeof(V) / sizeof(like[0])>>(from), V);
  }
}

// Calls body(i, like) for i below n, a register at a time and then one at a time.
template <class T, class Body>
OK_INLINE void for_lanes(i64 n, Body body) {
  constexpr int kLanes = kSimdBytes / sizeof(T);
  i64 i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Simd<T>{});
  for (; i < n; ++i) body(i, T{});
}

// Combines value(i, like) for i below n, where `like` is a T or a Simd<T> that says how many
// elements to give. A compiler may not reorder floating-point sums, so the lanes are spelled out.
// They also make a sum more accurate than a single chain.
template <class T, class Value, class Combine>
OK_INLINE T fold(i64 n, T identity, Value value, Combine combine) {
  T total = identity;
  i64 i = 0;
  if constexpr (!kIsComplex<T> && !kSame<T, bool>) {
    constexpr int kLanes = kSimdBytes / sizeof(T);
    if (n >= kLanes) {
      // Four chains hide an addition's latency. With narrow loads, each has a stream of its own.
      Simd<T> a = Simd<T>{} + identity, b = a, c = a, d = a;
      i64 quarter = n / (4 * kLanes) * kLanes, apart = kLoadsWholeLines ? kLanes : quarter;
      for (; i < quarter; i += kLanes) {
        i64 at = kLoadsWholeLines ? 4 * i : i;
        a = combine(a, value(at, a));
        b = combine(b, value(at + apart, a));
        c = combine(c, value(at + 2 * apart, a));
        d = combine(d, value(at + 3 * apart, a));
      }
      for (i *= 4; i + kLanes <= n; i += kLanes) a = combine(a, value(i, a));
      total = fold_lanes<T, kLanes>(combine(combine(a, b), combine(c, d)), combine);
    }
  }
  for (; i < n; ++i) total = combine(total, value(i, total));
  return total;
}

}  // namespace ok
