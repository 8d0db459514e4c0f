// The runtime API for kernels: launches by pointer, attributes and occupancy.
#pragma once
#include "launches.h"

namespace oksim {

template <class Use>
cudaError_t with_kernel(const void* function, Use use) {
  auto body = [&] {
    Kernel* kernel = kernel_at(uintptr_t(function));
    return kernel ? use(*kernel) : cudaErrorInvalidDeviceFunction;
  };
  return api_call(body, false);
}

inline cudaError_t launch_by_pointer(const void* function, const Configuration& configuration,
                                     void** arguments) {
  return with_kernel(function, [&](Kernel& kernel) {
    const cudaError_t earlier = std::exchange(last_error, cudaSuccess);
    pending_configurations().push_back(configuration);
    kernel.traits->call(function, arguments);
    return std::exchange(last_error, earlier);
  });
}

inline Configuration configuration_of(const cudaLaunchConfig_t& given, uintptr_t site) {
  Configuration c{given.gridDim, given.blockDim, given.dynamicSmemBytes, given.stream, site};
  for (const cudaLaunchAttribute* each = given.attrs; each < given.attrs + given.numAttrs; ++each) {
    const auto& size = each->val.clusterDim;
    if (each->id == cudaLaunchAttributeClusterDimension) c.cluster = {size.x, size.y, size.z};
    if (each->id == cudaLaunchAttributeCooperative) c.is_cooperative = each->val.cooperative;
  }
  return c;
}

cudaError_t set_shared_limit(const void* function, int bytes) {
  return cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

}  // namespace oksim

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return oksim::launch_by_pointer(function, {grid, block, shared_bytes, stream, OKSIM_CALLER},
                                  arguments);
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block,
                                        void** arguments, size_t shared_bytes,
                                        cudaStream_t stream) {
  oksim::Configuration configuration{grid, block, shared_bytes, stream, OKSIM_CALLER};
  configuration.is_cooperative = true;
  return oksim::launch_by_pointer(function, configuration, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* given, const void* function,
                                void** arguments) {
  return oksim::launch_by_pointer(function, oksim::configuration_of(*given, OKSIM_CALLER),
                                  arguments);
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return oksim::with_kernel(function, [&](oksim::Kernel& kernel) {
    if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed)
      kernel.allows_large_clusters = value;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    if (value < 0 || value + kernel.static_shared > kernel.module->card->most_shared_kib * 1024u)
      return cudaErrorInvalidValue;
    kernel.dynamic_limit = value;
    return cudaSuccess;
  });
}

// Registers and local memory are not counted, and are given as 0.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return oksim::with_kernel(function, [&](oksim::Kernel& kernel) {
    *attributes = {};
    attributes->sharedSizeBytes = kernel.static_shared;
    attributes->maxThreadsPerBlock = kernel.traits->most_threads;
    attributes->ptxVersion = attributes->binaryVersion = kernel.module->card->arch;
    attributes->maxDynamicSharedSizeBytes = kernel.most_dynamic_shared();
    attributes->preferredShmemCarveout = cudaSharedmemCarveoutDefault;
    attributes->requiredClusterWidth = kernel.traits->cluster.x;
    attributes->requiredClusterHeight = kernel.traits->cluster.y;
    attributes->requiredClusterDepth = kernel.traits->cluster.z;
    attributes->nonPortableClusterSizeAllowed = kernel.allows_large_clusters;
    return cudaSuccess;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned) {
  return oksim::with_kernel(function, [&](oksim::Kernel& kernel) {
    if (threads < 1) return cudaErrorInvalidValue;
    const bool fits =
        threads <= int(kernel.traits->most_threads) && shared_bytes <= kernel.most_dynamic_shared();
    *blocks = fits * oksim::blocks_per_processor(*kernel.module->card, threads,
                                                 kernel.static_shared + shared_bytes);
    return cudaSuccess;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int threads, size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads,
                                                                shared_bytes, 0);
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* size, const void* function,
                                                 const cudaLaunchConfig_t*) {
  return oksim::with_kernel(function, [&](oksim::Kernel& kernel) {
    *size = kernel.module->card->arch < 90 ? 1 : kernel.allows_large_clusters ? 16 : 8;
    return cudaSuccess;
  });
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* function,
                                           const cudaLaunchConfig_t* given) {
  return oksim::with_kernel(function, [&](oksim::Kernel& kernel) {
    oksim::Configuration c = oksim::configuration_of(*given, 0);
    if (oksim::volume(kernel.traits->cluster)) c.cluster = kernel.traits->cluster;
    if (!oksim::volume(c.cluster) || !oksim::volume(c.block)) return cudaErrorInvalidClusterSize;
    *clusters = oksim::resident_blocks(c, kernel) / oksim::volume(c.cluster);
    return cudaSuccess;
  });
}
