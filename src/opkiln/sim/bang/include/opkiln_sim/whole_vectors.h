// The intrinsics that are not elementwise: reductions, rearrangements, pools and the matrix unit.
#pragma once
#include <stdint.h>

#include "kernel.h"

template <class T>
OKSIM_INLINE T __bang_sum(const T* src, unsigned n) {
  return oksim::fold({"__bang_sum", 592}, oksim::Fold::kSum, oksim::vector(src), n);
}
template <class T>
OKSIM_INLINE unsigned __bang_count(const T* src, unsigned n) {
  return oksim::fold({"__bang_count"}, oksim::Fold::kCount, oksim::vector(src), n);
}
template <class T>
OKSIM_INLINE unsigned __bang_findfirst1(const T* src, unsigned n) {
  return oksim::fold({"__bang_findfirst1"}, oksim::Fold::kFindFirst, oksim::vector(src), n);
}
template <class T>
OKSIM_INLINE unsigned __bang_findlast1(const T* src, unsigned n) {
  return oksim::fold({"__bang_findlast1"}, oksim::Fold::kFindLast, oksim::vector(src), n);
}
template <class T>
OKSIM_INLINE void __bang_reduce_sum(T* dst, const T* src, unsigned n) {
  oksim::sum_groups(oksim::vector(dst), oksim::vector(src), n);
}

#define OKSIM_EXTREME(name, largest)                                            \
  template <class T>                                                            \
  OKSIM_INLINE void name(T* dst, const T* src, unsigned n) {                    \
    oksim::arg_extreme({#name, oksim::since<T>()}, largest, oksim::vector(dst), \
                       __builtin_object_size(dst, 0), oksim::vector(src), n);   \
  }
OKSIM_EXTREME(__bang_argmax, true)
OKSIM_EXTREME(__bang_argmin, false)

template <class T>
OKSIM_INLINE unsigned __bang_filter(T* dst, const T* src, const T* mask, unsigned n) {
  return oksim::filter({"__bang_filter"}, oksim::bits(dst), oksim::bits(src), oksim::vector(mask),
                       false, n);
}
template <class T>
OKSIM_INLINE unsigned __bang_filter_bitindex(T* dst, const T* src, const void* mask, unsigned n) {
  return oksim::filter({"__bang_filter_bitindex"}, oksim::bits(dst), oksim::bits(src), {mask}, true,
                       n);
}
template <class T, class I>
OKSIM_INLINE void __bang_lut(T* dst, const I* indices, const T* table, unsigned n, unsigned size) {
  static_assert(sizeof(T) == sizeof(I) && sizeof(T) > 1, "all three have 16 bits, or all 32");
  oksim::look_up(oksim::bits(dst), oksim::bits(indices), oksim::bits(table), n, size);
}

// `src` has h rows of w elements. The last arguments are where the result's first element comes
// from, then the step and the count along its rows, and the same down its columns.
#define OKSIM_REORDER(name, first, ...)                                                \
  template <class T>                                                                   \
  OKSIM_INLINE void name(T* dst, const T* src, unsigned height, unsigned width) {      \
    const long long h = height, w = width;                                             \
    oksim::reorder({#name}, oksim::bits(dst), oksim::bits(src), first, {__VA_ARGS__}); \
  }
OKSIM_REORDER(__bang_transpose, 0, w, h, 1, w)
OKSIM_REORDER(__bang_mirror, w - 1, -1, w, w, h)
OKSIM_REORDER(__bang_rotate90, w*(h - 1), -w, h, 1, w)
OKSIM_REORDER(__bang_rotate180, h* w - 1, -1, w, -w, h)
OKSIM_REORDER(__bang_rotate270, w - 1, w, h, -1, w)

template <class T>
OKSIM_INLINE void __bang_pad(T* dst, const T* src, unsigned c, unsigned h, unsigned w, unsigned top,
                             unsigned bottom, unsigned left, unsigned right,
                             oksim::Same<T> value = 0) {
  oksim::pad({"__bang_pad"}, oksim::vector(dst), oksim::vector(src),
             {c, h, w, top, bottom, left, right}, double(value));
}
template <class T>
OKSIM_INLINE void __bang_pad(T* dst, const T* src, unsigned c, unsigned h, unsigned w,
                             unsigned rows, unsigned columns) {
  __bang_pad(dst, src, c, h, w, rows, rows, columns, columns);
}

namespace oksim {

template <Pooling kHow, class... Sizes>
OKSIM_INLINE Window window_of(Sizes... sizes) {
  constexpr int kCount = sizeof...(Sizes);
  static_assert(kCount == 5 || kCount == 7 || kCount == 11,
                "a pool has no batch and no padding. It takes one image in HWC order: (dst, src, "
                "C, H, W, kh, kw, stride_w, stride_h), and then perhaps (in_dh, in_dw, out_dh, "
                "out_dw). For NCHW pass one plane at a time with C = 1, padded in NRAM first");
  static_assert(kHow != Pooling::kNanMax || kCount == 11,
                "the nan_ pools have only the form that ends with (in_dh, in_dw, out_dh, out_dw)");
  const unsigned s[kCount + 11] = {unsigned(sizes)...};
  if (kCount == 5) return {s[0], s[1], s[2], s[3], s[4], s[4], s[3]};
  if (kCount == 7) return {s[0], s[1], s[2], s[3], s[4], s[5], s[6]};
  return {s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9], s[10]};
}

template <class T>
using PoolIndex = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

}  // namespace oksim

#define OKSIM_POOL(name, arch, how)                                                          \
  template <class T, class... Sizes>                                                         \
  OKSIM_INLINE void name(T* dst, const T* src, Sizes... sizes) {                             \
    oksim::pool({#name, oksim::since<T>(arch)}, oksim::Pooling::how, oksim::vector(dst), {}, \
                oksim::vector(src), oksim::window_of<oksim::Pooling::how>(sizes...));        \
  }
#define OKSIM_EXTREME_POOLS(name, arch, how)                                                       \
  OKSIM_POOL(name, arch, how)                                                                      \
  template <class T, class... Sizes>                                                               \
  OKSIM_INLINE void name##_index(oksim::PoolIndex<T>* dst, const T* src, Sizes... sizes) {         \
    oksim::pool({#name "_index", oksim::since<T>(arch)}, oksim::Pooling::how, {},                  \
                oksim::vector(dst), oksim::vector(src),                                            \
                oksim::window_of<oksim::Pooling::how>(sizes...));                                  \
  }                                                                                                \
  template <class T, class... Dilations>                                                           \
  OKSIM_INLINE void name##_value_index(                                                            \
      T* dst, const T* src, unsigned c, unsigned h, unsigned w, unsigned kh, unsigned kw,          \
      unsigned stride_w, unsigned stride_h, unsigned value_index_stride, Dilations... dilations) { \
    auto* indices = (oksim::PoolIndex<T>*)((char*)dst + value_index_stride);                       \
    oksim::pool(                                                                                   \
        {#name "_value_index", oksim::since<T>(arch)}, oksim::Pooling::how, oksim::vector(dst),    \
        oksim::vector(indices), oksim::vector(src),                                                \
        oksim::window_of<oksim::Pooling::how>(c, h, w, kh, kw, stride_w, stride_h, dilations...)); \
  }
OKSIM_POOL(__bang_sumpool, 372, kSum)
OKSIM_POOL(__bang_avgpool, 372, kAverage)
OKSIM_EXTREME_POOLS(__bang_minpool, 372, kMin)
OKSIM_EXTREME_POOLS(__bang_maxpool, 372, kMax)
OKSIM_EXTREME_POOLS(__bang_nan_maxpool, 592, kNanMax)

template <class D, class A, class B>
OKSIM_INLINE void __bang_matmul(D* dst, const A* a, const B* b, unsigned m, unsigned k, unsigned n,
                                int fix_position = 0) {
  oksim::convolve({"__bang_matmul", oksim::since<A>()}, oksim::vector(dst), oksim::vector(a),
                  oksim::vector(b), {k, m, 1, 1, 1, 1, 1}, n, fix_position);
}

template <class D, class A, class B>
OKSIM_INLINE void __bang_conv(D* dst, const A* src, const B* filters, unsigned ci, unsigned h,
                              unsigned w, unsigned kh, unsigned kw, unsigned stride_w,
                              unsigned stride_h, unsigned co, unsigned in_dw, unsigned in_dh,
                              unsigned out_dw, unsigned out_dh, int fix_position = 0) {
  oksim::convolve({"__bang_conv", oksim::since<A>()}, oksim::vector(dst), oksim::vector(src),
                  oksim::vector(filters),
                  {ci, h, w, kh, kw, stride_w, stride_h, in_dh, in_dw, out_dh, out_dw}, co,
                  fix_position);
}
template <class D, class A, class B>
OKSIM_INLINE void __bang_conv(D* dst, const A* src, const B* filters, unsigned ci, unsigned h,
                              unsigned w, unsigned kh, unsigned kw, unsigned stride_w,
                              unsigned stride_h, unsigned co, int fix_position = 0) {
  __bang_conv(dst, src, filters, ci, h, w, kh, kw, stride_w, stride_h, co, 1, 1, 1, 1,
              fix_position);
}

template <class T>
OKSIM_INLINE void __bang_reshape_filter(T* dst, const T* src, unsigned n, unsigned h, unsigned w,
                                        unsigned c) {
  oksim::reshape_filter(oksim::bits(dst), oksim::bits(src), n, 1ull * h * w * c);
}
