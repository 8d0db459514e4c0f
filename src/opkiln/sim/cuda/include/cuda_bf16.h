#pragma once
#include "cuda_fp16.h"

using __nv_bfloat16 = oksim::Narrow<8>;
using __nv_bfloat162 = oksim::NarrowPair<8>;
using __nv_bfloat16_raw = oksim::NarrowBits<8>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
OKSIM_NARROW(__nv_bfloat16, __nv_bfloat162, bfloat16, bfloat162)
