// The GPUContext of the CUDA simulator, whose device memory is in this process.
//
// It is a CPUContext with more methods and no more data, so one object serves as both. That lets a
// kernel call Paddle's compiled kernels, such as SumKernel: gpu.py links those calls to the CPU's.
#pragma once
#include <cuda_runtime.h>

#include <array>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/backends/gpu/gpu_helper.h"
#include "paddle/phi/backends/gpu/gpu_info.h"

namespace phi {

class GPUContext : public CPUContext {
 public:
  gpuStream_t stream() const { return nullptr; }

  int GetComputeCapability() const { return backends::gpu::GetGPUComputeCapability(0); }
  int GetSMCount() const { return backends::gpu::GetGPUMultiProcessors(0); }
  int GetMaxThreadsPerBlock() const { return backends::gpu::GetGPUMaxThreadsPerBlock(0); }
  int GetMaxPhysicalThreadCount() const {
    return GetSMCount() * backends::gpu::GetGPUMaxThreadsPerMultiProcessor(0);
  }
  std::array<unsigned, 3> GetCUDAMaxGridDimSize() const {
    return backends::gpu::GetGpuMaxGridDimSize(0);
  }
};

using GPUDNNContext = GPUContext;
using KPSContext = GPUContext;

}  // namespace phi
