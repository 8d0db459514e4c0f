// Copies, fills and synchronisation.
#pragma once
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
  oksim::move(dst, src, size);
}

// The type of the value sets the width of an element. There are no vectors of double, so a literal
// with no suffix takes the destination's type.
#define OKSIM_FILL(name, space)                                                \
  template <class D, class T>                                                  \
  OKSIM_INLINE void name(D* dst, unsigned n, T value) {                        \
    using Literal = std::conditional_t<std::is_class_v<D>, D, float>;          \
    std::conditional_t<std::is_same_v<T, double>, Literal, T> element = value; \
    oksim::fill(#name, oksim::space, dst, n, &element, sizeof element);        \
  }
OKSIM_FILL(__bang_write_value, kNram)
OKSIM_FILL(__memset_nram, kNram)
OKSIM_FILL(__gdramset, kGdram)

template <class T>
OKSIM_INLINE void __bang_write_zero(T* dst, unsigned n) {
  long long zero = 0;
  oksim::fill("__bang_write_zero", oksim::kNram, dst, n, &zero, sizeof(T));
}

template <class T>
OKSIM_INLINE void __bang_atomic_reduce_add(T* dst, const T* src, unsigned n) {
  oksim::atomic_add(oksim::vector(dst), oksim::vector(src), n);
}
template <class T, class V, class = std::enable_if_t<std::is_convertible_v<V, T>>>
OKSIM_INLINE void __bang_atomic_reduce_add(T* dst, V value, unsigned n) {
  oksim::atomic_add(oksim::vector(dst), oksim::number(T(value)), n);
}

OKSIM_INLINE void __sync() { oksim::wait_for(7); }
OKSIM_INLINE void __sync_io() { oksim::wait_for(1 << oksim::kIo); }
OKSIM_INLINE void __sync_move() { oksim::wait_for(1 << oksim::kMove); }
OKSIM_INLINE void __sync_compute() { oksim::wait_for(1 << oksim::kCompute); }
OKSIM_INLINE void __sync_io_move_compute() { oksim::wait_for(7); }

#define OKSIM_BARRIER(name, cores, memory_cores, whole_union) \
  OKSIM_INLINE void name() { oksim::barrier(#name, cores, memory_cores, whole_union); }
OKSIM_BARRIER(__sync_cluster, true, true, false)
OKSIM_BARRIER(__sync_all_ipu_within_cluster, true, false, false)
OKSIM_BARRIER(__sync_all_ipu, true, false, true)
OKSIM_BARRIER(__sync_all_mpu, false, true, true)
OKSIM_BARRIER(__sync_all, true, true, true)
