// Copies, fills, gathers and scatters, and scalar accesses that name their memory.
#pragma once
#include <stdint.h>

#include "kernel.h"

// Counts of pieces are given less one.
#define OKSIM_COPIES(name, async)                                                               \
  OKSIM_INLINE void name(void* dst, const void* src, unsigned size, mluMemcpyDirection_t dir) { \
    oksim::copy(dst, src, size, dir, async, 1, {}, {});                                         \
  }                                                                                             \
  OKSIM_INLINE void name(void* dst, const void* src, unsigned size, mluMemcpyDirection_t dir,   \
                         unsigned dst_stride, int src_stride, unsigned segnum) {                \
    oksim::copy(dst, src, size, dir, async, 2, {dst_stride, segnum + 1ll},                      \
                {src_stride, segnum + 1ll});                                                    \
  }                                                                                             \
  OKSIM_INLINE void name(void* dst, const void* src, unsigned size, mluMemcpyDirection_t dir,   \
                         int dst_stride0, unsigned dst_segnum1, int dst_stride1,                \
                         unsigned dst_segnum2, int src_stride0, unsigned src_segnum1,           \
                         int src_stride1, unsigned src_segnum2) {                               \
    oksim::copy(dst, src, size, dir, async, 3,                                                  \
                {dst_stride0, dst_segnum1 + 1ll, dst_stride1, dst_segnum2 + 1ll},               \
                {src_stride0, src_segnum1 + 1ll, src_stride1, src_segnum2 + 1ll});              \
  }
OKSIM_COPIES(__memcpy, false)
OKSIM_COPIES(__memcpy_async, true)

OKSIM_INLINE void __bang_move(void* dst, const void* src, unsigned size) {
  oksim::move(dst, src, size, {}, {});
}
OKSIM_INLINE void __bang_move(void* dst, const void* src, unsigned size, int dst_stride,
                              int src_stride, unsigned segnum) {
  oksim::move(dst, src, size, {dst_stride, segnum + 1ll}, {src_stride, segnum + 1ll});
}
OKSIM_INLINE void __bang_move(void* dst, const void* src, unsigned size, int dst_stride0,
                              unsigned dst_segnum1, int dst_stride1, unsigned dst_segnum2,
                              int src_stride0, unsigned src_segnum1, int src_stride1,
                              unsigned src_segnum2) {
  oksim::move(dst, src, size, {dst_stride0, dst_segnum1 + 1ll, dst_stride1, dst_segnum2 + 1ll},
              {src_stride0, src_segnum1 + 1ll, src_stride1, src_segnum2 + 1ll});
}

// The type of the value sets the width of an element. There are no vectors of double, so a literal
// with no suffix takes the destination's type.
#define OKSIM_FILL(name, space, pipe)                                                        \
  template <class D, class T>                                                                \
  OKSIM_INLINE void name(D* dst, unsigned n, T value, int stride0 = 0, unsigned segnum1 = 0, \
                         int stride1 = 0, unsigned segnum2 = 0) {                            \
    using Literal = std::conditional_t<oksim::is_one_of<D, half, bfloat16_t>, D, float>;     \
    std::conditional_t<std::is_same_v<T, double>, Literal, T> element = value;               \
    oksim::fill(#name, oksim::space, oksim::pipe, dst, n, &element, sizeof element,          \
                {stride0, segnum1 + 1ll, stride1, segnum2 + 1ll});                           \
  }
OKSIM_FILL(__bang_write_value, kNram, kCompute)
OKSIM_FILL(__memset_nram, kNram, kCompute)
OKSIM_FILL(__nramset, kNram, kCompute)
OKSIM_FILL(__memset_nram_async, kNram, kMove)
OKSIM_FILL(__nramset_async, kNram, kMove)
OKSIM_FILL(__sramset, kSram, kPipes)
OKSIM_FILL(__gdramset, kGdram, kPipes)
OKSIM_FILL(__gdramset_async, kGdram, kIo)

template <class T>
OKSIM_INLINE void __bang_write_zero(T* dst, unsigned n) {
  long long zero = 0;
  oksim::fill("__bang_write_zero", oksim::kNram, oksim::kCompute, dst, n, &zero, sizeof(T), {});
}

// Offsets count bytes, and `count` is the true number of pieces.
#define OKSIM_INDEXED(name, scatters, async)                                             \
  template <class I>                                                                     \
  OKSIM_INLINE void name(void* dst, const void* src, const I* offsets, const void* mask, \
                         unsigned size, mluMemcpyDirection_t dir, unsigned stride,       \
                         unsigned count) {                                               \
    static_assert(std::is_unsigned_v<I>, "the offsets are unsigned integers");           \
    oksim::copy_pieces(#name, dst, src, dir, async,                                      \
                       {oksim::vector(offsets), mask, size, stride, count, scatters});   \
  }                                                                                      \
  template <class I>                                                                     \
  OKSIM_INLINE void name(void* dst, const void* src, const I* offsets, unsigned size,    \
                         mluMemcpyDirection_t dir, unsigned stride, unsigned count) {    \
    name(dst, src, offsets, nullptr, size, dir, stride, count);                          \
  }
OKSIM_INDEXED(__gather, false, false)
OKSIM_INDEXED(__gather_async, false, true)
OKSIM_INDEXED(__scatter, true, false)
OKSIM_INDEXED(__scatter_async, true, true)

OKSIM_INLINE void __bang_gather_async(void* dst, const void* src, const unsigned* offsets,
                                      const void* mask, unsigned size, unsigned stride,
                                      unsigned count) {
  __gather_async(dst, src, offsets, mask, size, GDRAM2NRAM, stride, count);
}

OKSIM_INLINE void __extension(void* dst, const void* src, const uint8_t* repeats, unsigned size,
                              mluMemcpyDirection_t, unsigned count) {
  using oksim::Type;
  const Type type = size == 1 ? Type::kU8 : size == 2 ? Type::kU16 : Type::kU32;
  oksim::repeat_each({dst, type}, {src, type}, oksim::vector(repeats), count);
}

#define OKSIM_SCALAR_ACCESS(memory, space)                                  \
  template <class T>                                                        \
  OKSIM_INLINE T __load_##memory(const T* src) {                            \
    oksim::require_space("__load_" #memory, oksim::space, src, sizeof(T));  \
    return *src;                                                            \
  }                                                                         \
  template <class T>                                                        \
  OKSIM_INLINE void __store_##memory(T* dst, oksim::Same<T> value) {        \
    oksim::require_space("__store_" #memory, oksim::space, dst, sizeof(T)); \
    *dst = value;                                                           \
  }
OKSIM_SCALAR_ACCESS(nram, kNram)
OKSIM_SCALAR_ACCESS(sram, kSram)
OKSIM_SCALAR_ACCESS(gdram, kGdram)

OKSIM_INLINE bool __is_dram(const void* address) { return oksim::is_off_chip(address); }
