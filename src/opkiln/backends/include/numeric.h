// The element types and their conversions, for device and host code alike.
//
// Kernels include no system header: that is what keeps a first call under a second.
#pragma once

#ifdef __CUDACC__
#define OK_INLINE __device__ __forceinline__
#else
#define OK_INLINE inline __attribute__((always_inline))
#endif

// The architecture where PTX can be used, which is under NVRTC and in the CUDA simulator. Else 0.
#ifdef __CUDACC_RTC__
#define OK_PTX __CUDA_ARCH__
#else
#define OK_PTX 0
#endif

namespace ok {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct u128 {
  u64 low, high;
};
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class T>
struct Complex {
  T real, imag;
  OK_INLINE Complex operator+(Complex other) const {
    return {real + other.real, imag + other.imag};
  }
  OK_INLINE Complex operator-(Complex other) const {
    return {real - other.real, imag - other.imag};
  }
};

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T> constexpr bool kIsComplex = false;
template <class T> constexpr bool kIsComplex<Complex<T>> = true;

template <bool kCondition, class A, class B> struct Choose {
  using Type = A;
};
template <class A, class B> struct Choose<false, A, B> {
  using Type = B;
};
template <bool kCondition, class A, class B> using If = typename Choose<kCondition, A, B>::Type;

// The type that arithmetic on T runs in.
template <class T> using Wide = If<kSame<T, f16> || kSame<T, bf16>, float, T>;

template <class To, class From>
OK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
#if OK_PTX
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

template <class T> OK_INLINE constexpr T smaller(T a, T b) { return b < a ? b : a; }
template <class T> OK_INLINE constexpr T larger(T a, T b) { return b > a ? b : a; }
template <class T> OK_INLINE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

template <class T> OK_INLINE T widen(T x) { return x; }

OK_INLINE float widen(bf16 x) { return bit_cast<float>(u32(x.bits) << 16); }

OK_INLINE float widen(f16 x) {
#if OK_PTX
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  // Put exponent and mantissa in place; one multiplication then rebiases normals and subnormals.
  u32 magnitude = u32(x.bits & 0x7fff) << 13;
  u32 finite = bit_cast<u32>(bit_cast<float>(magnitude) * 0x1p112f);
  u32 top = magnitude >= 0x0f800000 ? 0x7f800000 : 0;
  return bit_cast<float>(finite | top | u32(x.bits & 0x8000) << 16);
#endif
}

// Round to nearest, ties to even.
template <class T> OK_INLINE T narrow(Wide<T> x) { return x; }

template <>
OK_INLINE bf16 narrow<bf16>(float x) {
#if OK_PTX >= 800
  bf16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#else
  u32 bits = bit_cast<u32>(x);
  u32 rounded = bits + 0x7fff + (bits >> 16 & 1);
  return {u16((x != x ? 0x7fc00000 : rounded) >> 16)};
#endif
}

template <>
OK_INLINE f16 narrow<f16>(float x) {
#if OK_PTX
  f16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
#else
  u32 bits = bit_cast<u32>(x), magnitude = bits & 0x7fffffff;
  // Adding 0.5 leaves a subnormal's digits, rounded, at the bottom of the mantissa.
  u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
  u32 normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  u32 result = magnitude < 0x38800000 ? subnormal : smaller(normal, 0x7c00u);
  return {u16((magnitude > 0x7f800000 ? 0x7e00 : result) | (bits >> 16 & 0x8000))};
#endif
}

// Where a long sum of V is carried on the CPU.
template <class V>
using Carry = If<kSame<V, float>, double, If<kSame<V, Complex<float>>, Complex<double>, V>>;

// A wide value as the wide type of a dtype it is promoted to, rounded as that dtype would hold it.
template <class To, class From>
OK_INLINE Wide<To> promote(From x) {
  if constexpr (kIsComplex<To> && kIsComplex<From>) {
    return {decltype(To::real)(x.real), decltype(To::real)(x.imag)};
  } else if constexpr (kIsComplex<To>) {
    return {decltype(To::real)(x), 0};
  } else if constexpr (kSame<From, Wide<To>>) {
    return x;
  } else {
    return widen(narrow<To>(Wide<To>(x)));
  }
}

// N values side by side.
template <class T, int N>
struct Array {
  T at[N];
  OK_INLINE T& operator[](int i) { return at[i]; }
  OK_INLINE const T& operator[](int i) const { return at[i]; }

  OK_INLINE Array operator+(Array other) const {
#pragma unroll
    for (int i = 0; i < N; ++i) other[i] = at[i] + other[i];
    return other;
  }
};

}  // namespace ok
