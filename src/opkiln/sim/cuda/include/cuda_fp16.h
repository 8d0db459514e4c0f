#pragma once
#include "opkiln_sim/narrow_float.h"

using __half = oksim::Narrow<5>;
using __half2 = oksim::NarrowPair<5>;
using __half_raw = oksim::NarrowBits<5>;
using half = __half;
using half2 = __half2;
OKSIM_NARROW(__half, __half2, half, half2)
