// half and bfloat16, as simulated code of either language sees them.
#pragma once

// Always inlined, so that a finding inside such a function names the line that called it.
#define OKSIM_INLINE inline __attribute__((always_inline))

namespace oksim {

#pragma GCC visibility push(default)
// To and from floats of 16 bits, of which `exponent_bits` are the exponent.
enum class Rounding { kNearest, kTowardZero, kUp, kDown };
unsigned short narrow(double value, int exponent_bits, Rounding rounding = Rounding::kNearest);
float widen(unsigned short bits, int exponent_bits);
#pragma GCC visibility pop

template <int kExponentBits>
struct NarrowBits {
  unsigned short x;
};

template <int kExponentBits>
struct Narrow {
  unsigned short __x;

  Narrow() = default;
  OKSIM_INLINE Narrow(double value) : __x(narrow(value, kExponentBits)) {}
  template <int kOther>
  OKSIM_INLINE explicit Narrow(Narrow<kOther> other) : Narrow(double(other)) {}
  OKSIM_INLINE Narrow(double value, Rounding rounding)
      : __x(narrow(value, kExponentBits, rounding)) {}
  OKSIM_INLINE operator float() const { return widen(__x, kExponentBits); }
  OKSIM_INLINE Narrow(NarrowBits<kExponentBits> bits) : __x(bits.x) {}
  OKSIM_INLINE operator NarrowBits<kExponentBits>() const { return {__x}; }
  OKSIM_INLINE Narrow& operator++() { return *this = Narrow(float(*this) + 1.0); }
  OKSIM_INLINE Narrow& operator--() { return *this = Narrow(float(*this) - 1.0); }
  OKSIM_INLINE Narrow operator++(int) {
    Narrow old = *this;
    return ++*this, old;
  }
  OKSIM_INLINE Narrow operator--(int) {
    Narrow old = *this;
    return --*this, old;
  }

  // Templates, so that the ordinary copies stay trivial.
  template <class = void> OKSIM_INLINE Narrow(const volatile Narrow& other) : __x(other.__x) {}
  template <class = void> OKSIM_INLINE void operator=(const Narrow& other) volatile {
    __x = other.__x;
  }
  OKSIM_INLINE operator float() const volatile { return widen(__x, kExponentBits); }
};

}  // namespace oksim
