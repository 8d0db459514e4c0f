// N elements that move as one access, or as few as their size allows.
#pragma once
#include "numeric.h"

namespace ok {

// Starts to bring memory as far as the L2 cache. Unlike a load, it holds no register meanwhile.
OK_INLINE void prefetch_to_l2(const void* address) {
#if OK_PTX
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

template <class T, int N>
struct Vector {
  static constexpr int kBytes = sizeof(T) * N;
  static constexpr int kAlignment = (kBytes | 16) & -(kBytes | 16);  // at most 16
  // Narrow elements stay packed in whole registers until they are used.
  using Word = If<kAlignment >= 4, u32, If<kAlignment == 2, u16, u8>>;
  using Values = Array<Wide<T>, N>;

  alignas(kAlignment) Array<Word, kBytes / sizeof(Word)> words;

  static OK_INLINE Vector load(const T* from) { return *reinterpret_cast<const Vector*>(from); }
  OK_INLINE void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }

  // Returns the elements from number `skip` on, of this vector and the one that follows it.
  // Registers cannot be indexed, so each bit of the distance moves all of them or none.
  OK_INLINE Vector joined(const Vector& next, u32 skip) const {
    static_assert(kBytes == 16);
    auto all = bit_cast<Array<u32, 8>>(Array<Vector, 2>{*this, next});
    u32 bytes = skip * sizeof(T);
#pragma unroll
    for (int i = 0; i < 6; ++i) all[i] = bytes & 8 ? all[i + 2] : all[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) all[i] = bytes & 4 ? all[i + 1] : all[i];
    Vector result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.words[i] = __funnelshift_r(all[i], all[i + 1], bytes % 4 * 8);
    return result;
  }

  OK_INLINE Values unpack() const {
    Values values;
    auto elements = bit_cast<Array<T, N>>(words);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kSame<T, bf16> && N % 2 == 0) {
        values[i] = bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      } else {
        values[i] = widen(elements[i]);
      }
    }
    return values;
  }

  static OK_INLINE Vector pack(const Values& values) {
    Vector packed;
    // From sm_80 one instruction converts two values.
    if constexpr (OK_PTX >= 800 && !kSame<T, Wide<T>> && N % 2 == 0) {
#if OK_PTX
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        float low = values[2 * i], high = values[2 * i + 1];
        if constexpr (kSame<T, bf16>) {
          asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed.words[i]) : "f"(high), "f"(low));
        } else {
          asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed.words[i]) : "f"(high), "f"(low));
        }
      }
#endif
    } else {
      Array<T, N> elements;
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = narrow<T>(values[i]);
      packed.words = bit_cast<decltype(words)>(elements);
    }
    return packed;
  }

  // Call this between two passes that widen the values. Left alone, the compiler keeps the first
  // one's widened values for the second, in twice the registers, and fewer blocks fit. Adding a
  // zero that it cannot see through makes it widen them again. The grid must have no z dimension.
  OK_INLINE void keep_packed() {
    if constexpr (sizeof(T) < 8 && !kSame<T, float> && N > 1) {
#pragma unroll
      for (Word& word : words.at) word += blockIdx.z;
    }
  }

  static OK_INLINE Vector all(Wide<T> value) {
    Array<T, N> elements;
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = narrow<T>(value);
    return {bit_cast<decltype(words)>(elements)};
  }
};

}  // namespace ok
