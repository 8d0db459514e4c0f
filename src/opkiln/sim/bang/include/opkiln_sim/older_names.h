// Names from toolkits before 4.0, which much published code still uses.
#pragma once
#include "elementwise.h"
#include "whole_vectors.h"

#define OKSIM_OLDER_NAME(older, newer)                       \
  template <class... Arguments>                              \
  OKSIM_INLINE auto __bang_##older(Arguments... arguments) { \
    return __bang_##newer(arguments...);                     \
  }
OKSIM_OLDER_NAME(add_const, add_scalar)
OKSIM_OLDER_NAME(sub_const, sub_scalar)
OKSIM_OLDER_NAME(mul_const, mul_scalar)
OKSIM_OLDER_NAME(collect, filter)
OKSIM_OLDER_NAME(collect_bitindex, filter_bitindex)
OKSIM_OLDER_NAME(max, argmax)
OKSIM_OLDER_NAME(min, argmin)
OKSIM_OLDER_NAME(taylor4_sin, active_sin)
OKSIM_OLDER_NAME(taylor4_cos, active_cos)
