// The runtime API for errors and for the device, and the hints that change nothing in a simulator.
#pragma once
#include "api_memory.h"
#include "errors.h"
#include "kernels.h"

cudaError_t cudaPeekAtLastError() { return oksim::last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = oksim::last_error;
  if (error != oksim::sticky_error) oksim::last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) { return oksim::describe(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return oksim::describe(error).text; }

cudaError_t cudaDeviceSynchronize() {
  using namespace oksim;
  note("wait");
  return api_call([] { return wait_for(nullptr); });
}

cudaError_t cudaDeviceReset() {
  using namespace oksim;
  cudaDeviceSynchronize();
  std::lock_guard lock(device_lock);
  last_error = sticky_error = cudaSuccess;
  return api_call([] {
    for (auto& entry : memory.regions) memory.release(entry.first);
    return wait_for(nullptr);
  });
}

namespace oksim {

inline cudaDeviceProp properties_of(const Card& card) {
  cudaDeviceProp p{};
  snprintf(p.name, sizeof p.name, "opkiln simulator (sm_%d)", card.arch);
  p.major = card.arch / 10, p.minor = card.arch % 10;
  p.totalGlobalMem = memory.capacity;
  p.multiProcessorCount = card.processors;
  p.maxThreadsPerMultiProcessor = card.threads_per_processor;
  p.maxBlocksPerMultiProcessor = card.blocks_per_processor;
  p.sharedMemPerBlockOptin = card.most_shared_kib << 10;
  p.sharedMemPerMultiprocessor = card.shared_kib_per_processor << 10;
  p.reservedSharedMemPerBlock = card.arch >= 80 ? kReservedShared : 0;
  p.l2CacheSize = card.l2_mib << 20;
  p.persistingL2CacheMaxSize = card.arch >= 80 ? p.l2CacheSize / 4 * 3 : 0;
  p.accessPolicyMaxWindowSize = card.arch >= 80 ? (128 << 20) - 4096 : 0;
  p.memoryBusWidth = card.memory_bus_bits;
  p.clusterLaunch = card.arch >= 90;

  p.warpSize = 32, p.maxThreadsPerBlock = kMostThreads, p.sharedMemPerBlock = kDefaultShared;
  memcpy(p.maxThreadsDim, &kLargestBlock, sizeof p.maxThreadsDim);
  memcpy(p.maxGridSize, &kLargestGrid, sizeof p.maxGridSize);
  p.regsPerBlock = p.regsPerMultiprocessor = p.totalConstMem = 65536;
  p.memPitch = 0x7fffffff, p.asyncEngineCount = 3;
  p.textureAlignment = p.surfaceAlignment = 512, p.texturePitchAlignment = 32;
  p.maxTexture1D = p.maxTexture2D[0] = p.maxSurface2D[0] = p.maxTexture2DLinear[0] = 131072;
  p.maxTexture2D[1] = p.maxSurface2D[1] = 65536;
  p.maxTexture2DLinear[1] = 65000, p.maxTexture2DLinear[2] = 2097120;
  p.maxSurface1D = p.maxTextureCubemap = p.maxTexture1DLayered[0] = 32768;
  p.maxTexture2DLayered[0] = p.maxTexture2DLayered[1] = 32768;
  p.maxTexture1DLayered[1] = p.maxTexture2DLayered[2] = 2048;
  for (int d = 0; d < 3; ++d) p.maxTexture3D[d] = p.maxSurface3D[d] = 16384;
  p.canMapHostMemory = p.concurrentKernels = p.unifiedAddressing = p.streamPrioritiesSupported = 1;
  p.globalL1CacheSupported = p.localL1CacheSupported = p.managedMemory = p.concurrentManagedAccess =
      1;
  p.computePreemptionSupported = p.canUseHostPointerForRegisteredMem = p.cooperativeLaunch = 1;
  p.hostRegisterSupported = p.memoryPoolsSupported = p.unifiedFunctionPointers = 1;
  return p;
}

// Whatever is not listed is a feature that the simulated card lacks.
inline int attribute_of(const Card& card, cudaDeviceAttr attribute) {
  const cudaDeviceProp p = properties_of(card);
  switch (attribute) {
#define OKSIM_CASE(name, value) \
  case cudaDevAttr##name:       \
    return value;
    OKSIM_CASE(MaxThreadsPerBlock, p.maxThreadsPerBlock)
    OKSIM_CASE(MaxBlockDimX, p.maxThreadsDim[0])
    OKSIM_CASE(MaxBlockDimY, p.maxThreadsDim[1])
    OKSIM_CASE(MaxBlockDimZ, p.maxThreadsDim[2])
    OKSIM_CASE(MaxGridDimX, p.maxGridSize[0])
    OKSIM_CASE(MaxGridDimY, p.maxGridSize[1])
    OKSIM_CASE(MaxGridDimZ, p.maxGridSize[2])
    OKSIM_CASE(WarpSize, p.warpSize)
    OKSIM_CASE(MaxSharedMemoryPerBlock, p.sharedMemPerBlock)
    OKSIM_CASE(MaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin)
    OKSIM_CASE(MaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor)
    OKSIM_CASE(ReservedSharedMemoryPerBlock, p.reservedSharedMemPerBlock)
    OKSIM_CASE(TotalConstantMemory, p.totalConstMem)
    OKSIM_CASE(MaxPitch, p.memPitch)
    OKSIM_CASE(MaxRegistersPerBlock, p.regsPerBlock)
    OKSIM_CASE(MaxRegistersPerMultiprocessor, p.regsPerMultiprocessor)
    OKSIM_CASE(MultiProcessorCount, p.multiProcessorCount)
    OKSIM_CASE(MaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor)
    OKSIM_CASE(MaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor)
    OKSIM_CASE(ComputeCapabilityMajor, p.major)
    OKSIM_CASE(ComputeCapabilityMinor, p.minor)
    OKSIM_CASE(ClockRate, card.clock_mhz * 1000)
    OKSIM_CASE(MemoryClockRate, card.memory_clock_mhz * 1000)
    OKSIM_CASE(GlobalMemoryBusWidth, p.memoryBusWidth)
    OKSIM_CASE(L2CacheSize, p.l2CacheSize)
    OKSIM_CASE(MaxPersistingL2CacheSize, p.persistingL2CacheMaxSize)
    OKSIM_CASE(MaxAccessPolicyWindowSize, p.accessPolicyMaxWindowSize)
    OKSIM_CASE(AsyncEngineCount, p.asyncEngineCount)
    OKSIM_CASE(ClusterLaunch, p.clusterLaunch)
    OKSIM_CASE(SingleToDoublePrecisionPerfRatio, card.arch % 10 ? 64 : 2)
    OKSIM_CASE(TextureAlignment, p.textureAlignment)
    OKSIM_CASE(TexturePitchAlignment, p.texturePitchAlignment)
    OKSIM_CASE(SurfaceAlignment, p.surfaceAlignment)
    OKSIM_CASE(MaxTexture1DWidth, p.maxTexture1D)
    OKSIM_CASE(MaxTexture1DLinearWidth, 1 << 28)
    OKSIM_CASE(MaxTexture2DWidth, p.maxTexture2D[0])
    OKSIM_CASE(MaxTexture2DHeight, p.maxTexture2D[1])
    OKSIM_CASE(MaxTexture3DWidth, p.maxTexture3D[0])
    OKSIM_CASE(MaxTexture3DHeight, p.maxTexture3D[1])
    OKSIM_CASE(MaxTexture3DDepth, p.maxTexture3D[2])
#undef OKSIM_CASE
    case cudaDevAttrGpuOverlap:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrStreamPrioritiesSupported:
    case cudaDevAttrGlobalL1CacheSupported:
    case cudaDevAttrLocalL1CacheSupported:
    case cudaDevAttrManagedMemory:
    case cudaDevAttrConcurrentManagedAccess:
    case cudaDevAttrComputePreemptionSupported:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrHostRegisterSupported:
    case cudaDevAttrMemoryPoolsSupported:
      return 1;
    default:
      return 0;
  }
}

// There is one device, number 0.
template <class Value>
cudaError_t answer(Value* to, const Value& value, int device = 0) {
  if (to && !device) *to = value;
  return device ? status(cudaErrorInvalidDevice) : to ? cudaSuccess : status(cudaErrorInvalidValue);
}

inline std::map<cudaLimit, size_t> limits = {{cudaLimitStackSize, 1024},
                                             {cudaLimitPrintfFifoSize, 1 << 20},
                                             {cudaLimitMallocHeapSize, 8 << 20}};

}  // namespace oksim

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return oksim::answer(properties, oksim::properties_of(oksim::card_for(OKSIM_CALLER)), device);
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return oksim::answer(value, oksim::attribute_of(oksim::card_for(OKSIM_CALLER), attribute),
                       device);
}
cudaError_t cudaGetDeviceCount(int* count) { return oksim::answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return oksim::answer(device, 0); }
cudaError_t cudaChooseDevice(int* device, const cudaDeviceProp*) {
  return oksim::answer(device, 0);
}
cudaError_t cudaSetDevice(int device) {
  return oksim::status(device ? cudaErrorInvalidDevice : cudaSuccess);
}
cudaError_t cudaInitDevice(int device, unsigned, unsigned) { return cudaSetDevice(device); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return oksim::answer(can, 0, device | peer);
}
cudaError_t cudaRuntimeGetVersion(int* version) { return oksim::answer(version, CUDART_VERSION); }
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
cudaError_t cudaGetDeviceFlags(unsigned* flags) {
  return oksim::answer<unsigned>(flags, cudaDeviceMapHost);
}
cudaError_t cudaDeviceGetCacheConfig(cudaFuncCache* to) {
  return oksim::answer(to, cudaFuncCachePreferNone);
}
cudaError_t cudaDeviceGetSharedMemConfig(cudaSharedMemConfig* to) {
  return oksim::answer(to, cudaSharedMemBankSizeFourByte);
}

// Limits are remembered, and not enforced.
cudaError_t cudaDeviceSetLimit(cudaLimit limit, size_t value) {
  return oksim::api_call([&] { return oksim::limits[limit] = value, cudaSuccess; }, false);
}
cudaError_t cudaDeviceGetLimit(size_t* value, cudaLimit limit) {
  return oksim::api_call([&] { return *value = oksim::limits[limit], cudaSuccess; }, false);
}

// These only affect speed.
#define OKSIM_HINT(name, ...) \
  OKSIM_EXPORT cudaError_t name(__VA_ARGS__) { return oksim::status(); }
OKSIM_HINT(cudaSetDeviceFlags, unsigned)
OKSIM_HINT(cudaDeviceSetCacheConfig, cudaFuncCache)
OKSIM_HINT(cudaDeviceSetSharedMemConfig, cudaSharedMemConfig)
OKSIM_HINT(cudaFuncSetCacheConfig, const void*, cudaFuncCache)
OKSIM_HINT(cudaFuncSetSharedMemConfig, const void*, cudaSharedMemConfig)
OKSIM_HINT(cudaCtxResetPersistingL2Cache)
OKSIM_HINT(cudaStreamSetAttribute, cudaStream_t, cudaStreamAttrID, const cudaStreamAttrValue*)
OKSIM_HINT(cudaStreamAttachMemAsync, cudaStream_t, void*, size_t, unsigned)
OKSIM_HINT(cudaMemPrefetchAsync, const void*, size_t, cudaMemLocation, unsigned, cudaStream_t)
OKSIM_HINT(cudaMemAdvise, const void*, size_t, cudaMemoryAdvise, cudaMemLocation)
OKSIM_HINT(cudaMemPoolSetAttribute, cudaMemPool_t, cudaMemPoolAttr, void*)
OKSIM_HINT(cudaMemPoolTrimTo, cudaMemPool_t, size_t)
OKSIM_HINT(cudaDeviceGraphMemTrim, int)
OKSIM_HINT(cudaGraphUpload, cudaGraphExec_t, cudaStream_t)
OKSIM_HINT(cudaProfilerStart)
OKSIM_HINT(cudaProfilerStop)
#undef OKSIM_HINT
