// What nvcc puts before every .cu file. The simulator's crt/ headers go first, since NVIDIA's would
// be found beside the headers that include them.
#pragma once
#pragma GCC system_header
#include <crt/host_defines.h>
#define __CUDACC_VER_MAJOR__ (CUDART_VERSION / 1000)
#define __CUDACC_VER_MINOR__ (CUDART_VERSION % 1000 / 10)
#define __CUDACC_VER_BUILD__ 0

#include <crt/common_functions.h>
#include <crt/device_functions.h>
#include <cuda_runtime.h>
#include <opkiln_sim/cuda12.h>
