// Vector registers, which a __mlu_vector__ function computes on.
#pragma once
#include <stdint.h>

#include "kernel.h"

constexpr unsigned __vv_get_length() { return 256; }  // in bytes

namespace oksim {

template <class T>
struct Register {
  static constexpr unsigned kLanes = __vv_get_length() / sizeof(T);
  T lanes[kLanes];
};

// A number stands for a register that holds it in every lane.
template <class T, class V>
OKSIM_INLINE T lane_of(const V& operand, unsigned i) {
  if constexpr (std::is_same_v<V, Register<T>>)
    return operand.lanes[i];
  else
    return T(operand);
}

}  // namespace oksim

using vv_float = oksim::Register<float>;
using vv_half = oksim::Register<half>;
using vv_int16 = oksim::Register<int16_t>;
using vv_uint16 = oksim::Register<uint16_t>;
using vv_int32 = oksim::Register<int32_t>;
using vv_uint32 = oksim::Register<uint32_t>;

// In the formula, x holds lane i of each operand.
#define OKSIM_LANEWISE(name, operands, ...)                                       \
  template <class T, class... V>                                                  \
  std::enable_if_t<sizeof...(V) == operands> __vv_##name(oksim::Register<T>& dst, \
                                                         const V&... sources) {   \
    for (unsigned i = 0; i < dst.kLanes; ++i) {                                   \
      const T x[] = {oksim::lane_of<T>(sources, i)...};                           \
      dst.lanes[i] = __VA_ARGS__;                                                 \
    }                                                                             \
  }
OKSIM_LANEWISE(move, 1, x[0])
OKSIM_LANEWISE(index, 2, x[0] + T(i) * x[1])
OKSIM_LANEWISE(add, 2, x[0] + x[1])
OKSIM_LANEWISE(sub, 2, x[0] - x[1])
OKSIM_LANEWISE(mul, 2, x[0] * x[1])
OKSIM_LANEWISE(mulh, 2, int64_t(x[0]) * x[1] >> 8 * sizeof(T))
OKSIM_LANEWISE(xor, 2, x[0] ^ x[1])
OKSIM_LANEWISE(trixor, 3, x[0] ^ x[1] ^ x[2])

template <class T>
OKSIM_INLINE void __vv_store(T* dst, const oksim::Register<T>& source,
                             unsigned n = oksim::Register<T>::kLanes) {
  const size_t bytes = (n < source.kLanes ? n : source.kLanes) * sizeof(T);
  oksim::fill("__vv_store", oksim::kNram, oksim::kCompute, dst, 1, source.lanes, bytes, {});
}
