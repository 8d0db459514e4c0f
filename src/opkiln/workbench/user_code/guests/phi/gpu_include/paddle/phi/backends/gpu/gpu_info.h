// Paddle's names for CUDA's runtime, which its CPU build lacks.
#pragma once
#include <cuda_runtime.h>

#include <array>

#include "paddle/phi/core/enforce.h"

#define PADDLE_ENFORCE_GPU_SUCCESS(call)                                        \
  do {                                                                          \
    if (const cudaError_t status = (call))                                      \
      PADDLE_THROW(common::errors::External("%s", cudaGetErrorString(status))); \
  } while (false)

namespace phi {

using gpuStream_t = cudaStream_t;
using gpuError_t = cudaError_t;
using gpuMemcpyKind = cudaMemcpyKind;
constexpr auto gpuSuccess = cudaSuccess;
constexpr auto gpuMemcpyHostToDevice = cudaMemcpyHostToDevice;
constexpr auto gpuMemcpyDeviceToHost = cudaMemcpyDeviceToHost;
constexpr auto gpuMemcpyDeviceToDevice = cudaMemcpyDeviceToDevice;

namespace backends::gpu {

inline cudaDeviceProp GetDeviceProperties(int) {
  cudaDeviceProp properties;
  return cudaGetDeviceProperties(&properties, 0), properties;
}

inline int GetCurrentDeviceId() { return 0; }
inline int GetGPUComputeCapability(int id) {
  return 10 * GetDeviceProperties(id).major + GetDeviceProperties(id).minor;
}
inline int GetGPUMultiProcessors(int id) { return GetDeviceProperties(id).multiProcessorCount; }
inline int GetGPUMaxThreadsPerBlock(int id) { return GetDeviceProperties(id).maxThreadsPerBlock; }
inline int GetGPUMaxThreadsPerMultiProcessor(int id) {
  return GetDeviceProperties(id).maxThreadsPerMultiProcessor;
}
inline std::array<unsigned, 3> GetGpuMaxGridDimSize(int id) {
  const cudaDeviceProp device = GetDeviceProperties(id);
  return {unsigned(device.maxGridSize[0]), unsigned(device.maxGridSize[1]),
          unsigned(device.maxGridSize[2])};
}

inline void GpuMemsetAsync(void* to, int byte, size_t bytes, gpuStream_t stream) {
  PADDLE_ENFORCE_GPU_SUCCESS(cudaMemsetAsync(to, byte, bytes, stream));
}
inline void GpuMemcpyAsync(void* to, const void* from, size_t bytes, gpuMemcpyKind kind,
                           gpuStream_t stream) {
  PADDLE_ENFORCE_GPU_SUCCESS(cudaMemcpyAsync(to, from, bytes, kind, stream));
}

}  // namespace backends::gpu
}  // namespace phi

using phi::gpuStream_t;
