// float4 and its kin. Their alignment is CUDA's, which is what makes a misaligned access one.
#pragma once
#include "abi.h"

#define OKSIM_VECTORS(name, Scalar)                                                            \
  struct name##1 { Scalar x; };                                                                \
  struct alignas(2 * sizeof(Scalar)) name##2 { Scalar x, y; };                                 \
  struct alignas(sizeof(Scalar) < 4 ? 4 * sizeof(Scalar) : 16) name##4 { Scalar x, y, z, w; }; \
  OKSIM_INLINE name##1 make_##name##1(Scalar x) { return {x}; }                                \
  OKSIM_INLINE name##2 make_##name##2(Scalar x, Scalar y) { return {x, y}; }                   \
  OKSIM_INLINE name##3 make_##name##3(Scalar x, Scalar y, Scalar z) { return {x, y, z}; }      \
  OKSIM_INLINE name##4 make_##name##4(Scalar x, Scalar y, Scalar z, Scalar w) {                \
    return {x, y, z, w};                                                                       \
  }
#define OKSIM_ALL_VECTORS(name, Scalar) \
  struct name##3 { Scalar x, y, z; };   \
  OKSIM_VECTORS(name, Scalar)

OKSIM_VECTORS(uint, unsigned)
OKSIM_ALL_VECTORS(char, signed char)
OKSIM_ALL_VECTORS(uchar, unsigned char)
OKSIM_ALL_VECTORS(short, short)
OKSIM_ALL_VECTORS(ushort, unsigned short)
OKSIM_ALL_VECTORS(int, int)
OKSIM_ALL_VECTORS(long, long)
OKSIM_ALL_VECTORS(ulong, unsigned long)
OKSIM_ALL_VECTORS(longlong, long long)
OKSIM_ALL_VECTORS(ulonglong, unsigned long long)
OKSIM_ALL_VECTORS(float, float)
OKSIM_ALL_VECTORS(double, double)

// Loads and stores with cache hints. There is no cache, so only the volatile one differs.
#define OKSIM_LOAD(name) \
  template <class Value> OKSIM_INLINE Value name(const Value* from) { return *from; }
#define OKSIM_STORE(name)                                                              \
  template <class Value, class Given> OKSIM_INLINE void name(Value* to, Given value) { \
    *to = value;                                                                       \
  }
OKSIM_LOAD(__ldg)
OKSIM_LOAD(__ldca)
OKSIM_LOAD(__ldcg)
OKSIM_LOAD(__ldcs)
OKSIM_LOAD(__ldlu)
OKSIM_STORE(__stwb)
OKSIM_STORE(__stcg)
OKSIM_STORE(__stcs)
OKSIM_STORE(__stwt)
template <class Value> OKSIM_INLINE Value __ldcv(const Value* from) {
  return *static_cast<const volatile Value*>(from);
}
