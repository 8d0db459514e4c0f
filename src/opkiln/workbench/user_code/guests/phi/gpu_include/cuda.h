// Paddle's kernels include the driver's header only for its version.
#pragma once
#include <cuda_runtime.h>

#ifndef CUDA_VERSION
#define CUDA_VERSION 12000
#endif
