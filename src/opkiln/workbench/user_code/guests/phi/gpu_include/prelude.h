// What comes before a PHI file that is built for the CUDA simulator.
//
// The installed Paddle is a CPU build, so its core is read first, as that library saw it. The GPU's
// macros are defined only afterwards. Paddle's own headers for launch configurations, ForRange and
// the elementwise and reduce helpers then take their GPU branches.
#pragma once
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "glog/logging.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

#pragma push_macro("__CUDACC__")
#pragma push_macro("__CUDA_ARCH__")
#undef __CUDACC__
#undef __CUDA_ARCH__
#undef __NVCC__
#include "paddle/phi/backends/all_context.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/common/memory_utils.h"
#include "paddle/phi/common/transform.h"
#include "paddle/phi/core/custom_kernel.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/tensor_utils.h"
#pragma pop_macro("__CUDACC__")
#pragma pop_macro("__CUDA_ARCH__")

#define PADDLE_WITH_CUDA 1
#define __NVCC__ 1
#define EIGEN_NO_CUDA 1  // Eigen's expressions run on the host.
#ifndef __CUDACC_VER_MAJOR__
#define __CUDACC_VER_MAJOR__ (CUDA_VERSION / 1000)
#define __CUDACC_VER_MINOR__ 0
#endif

#include "paddle/phi/core/kernel_registry.h"
