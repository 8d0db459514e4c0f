// The CUDA runtime API. The simulator's runtime defines the calls that have state; the others are
// spelled in terms of those.
#pragma once
#include "abi.h"

#define CUDART_VERSION 13000
#define CUDA_VERSION CUDART_VERSION
#define CUDART_CB
#define cudaStreamLegacy cudaStream_t(1)
#define cudaStreamPerThread cudaStream_t(2)

typedef struct CUevent_st* cudaEvent_t;
typedef void (*cudaHostFn_t)(void*);
typedef void (*cudaStreamCallback_t)(cudaStream_t, cudaError_t, void*);

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual
};
enum cudaLimit { cudaLimitStackSize, cudaLimitPrintfFifoSize, cudaLimitMallocHeapSize };
enum cudaSharedCarveout {
  cudaSharedmemCarveoutDefault = -1,
  cudaSharedmemCarveoutMaxL1,
  cudaSharedmemCarveoutMaxShared = 100
};
constexpr unsigned cudaStreamDefault = 0, cudaStreamNonBlocking = 1;
constexpr unsigned cudaEventDefault = 0, cudaEventBlockingSync = 1, cudaEventDisableTiming = 2;
constexpr unsigned cudaHostAllocDefault = 0, cudaHostAllocPortable = 1, cudaHostAllocMapped = 2,
                   cudaHostAllocWriteCombined = 4;
constexpr unsigned cudaMemAttachGlobal = 1, cudaMemAttachHost = 2, cudaDeviceMapHost = 8;
constexpr unsigned cudaHostRegisterDefault = 0;
constexpr int cudaCpuDeviceId = -1;
enum cudaMemLocationType { cudaMemLocationTypeDevice = 1, cudaMemLocationTypeHost };
struct cudaMemLocation {
  cudaMemLocationType type;
  int id;
};

// The values given here are an A100's. The limits that the simulator enforces are filled in by it.
struct cudaDeviceProp {
  char name[256] = "opkiln simulator (sm_80)";
  int major = 8, minor = 0, warpSize = 32;
  size_t totalGlobalMem, sharedMemPerBlock, sharedMemPerBlockOptin, sharedMemPerMultiprocessor;
  int multiProcessorCount, maxThreadsPerBlock, maxThreadsPerMultiProcessor,
      maxBlocksPerMultiProcessor;
  int maxThreadsDim[3], maxGridSize[3];
  size_t totalConstMem = 65536, memPitch = 2147483647, textureAlignment = 512;
  int regsPerBlock = 65536, regsPerMultiprocessor = 65536, l2CacheSize = 40 << 20;
  int clockRate = 1410000, memoryClockRate = 1215000, memoryBusWidth = 5120;
  int unifiedAddressing = 1, managedMemory = 1, concurrentManagedAccess = 1, canMapHostMemory = 1;
  int concurrentKernels = 1, deviceOverlap = 1, asyncEngineCount = 3, streamPrioritiesSupported = 1;
  int cooperativeLaunch, integrated, ECCEnabled, computeMode, kernelExecTimeoutEnabled, pciBusID,
      pciDeviceID, pciDomainID;
};

#define OKSIM_ATTRIBUTES(ROW)                                       \
  ROW(MaxThreadsPerBlock, maxThreadsPerBlock)                       \
  ROW(WarpSize, warpSize)                                           \
  ROW(MaxBlockDimX, maxThreadsDim[0])                               \
  ROW(MaxBlockDimY, maxThreadsDim[1])                               \
  ROW(MaxBlockDimZ, maxThreadsDim[2])                               \
  ROW(MaxGridDimX, maxGridSize[0])                                  \
  ROW(MaxGridDimY, maxGridSize[1])                                  \
  ROW(MaxGridDimZ, maxGridSize[2])                                  \
  ROW(MaxSharedMemoryPerBlock, sharedMemPerBlock)                   \
  ROW(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin)         \
  ROW(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor) \
  ROW(TotalConstantMemory, totalConstMem)                           \
  ROW(MaxRegistersPerBlock, regsPerBlock)                           \
  ROW(MaxRegistersPerMultiprocessor, regsPerMultiprocessor)         \
  ROW(MultiProcessorCount, multiProcessorCount)                     \
  ROW(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor)     \
  ROW(MaxBlocksPerMultiprocessor, maxBlocksPerMultiProcessor)       \
  ROW(L2CacheSize, l2CacheSize)                                     \
  ROW(ComputeCapabilityMajor, major)                                \
  ROW(ComputeCapabilityMinor, minor)                                \
  ROW(ClockRate, clockRate)                                         \
  ROW(MemoryClockRate, memoryClockRate)                             \
  ROW(GlobalMemoryBusWidth, memoryBusWidth)                         \
  ROW(CooperativeLaunch, cooperativeLaunch)                         \
  ROW(ManagedMemory, managedMemory)                                 \
  ROW(ConcurrentKernels, concurrentKernels)
#define OKSIM_ENUMERATOR(name, field) cudaDevAttr##name,
enum cudaDeviceAttr { OKSIM_ATTRIBUTES(OKSIM_ENUMERATOR) };
#undef OKSIM_ENUMERATOR

#pragma GCC visibility push(default)
namespace oksim {
cudaError_t synchronize();
cudaError_t status(cudaError_t own = cudaSuccess);  // an earlier fault, or else `own`
cudaError_t find_symbol(const void* symbol, void** address, size_t* size);
cudaError_t occupancy(int* blocks, const void* kernel, int threads, size_t shared_bytes);
}  // namespace oksim

cudaError_t cudaGetLastError();
cudaError_t cudaPeekAtLastError();
const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDeviceReset();
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaMalloc(void** address, size_t size);
cudaError_t cudaMallocManaged(void** address, size_t size, unsigned flags = cudaMemAttachGlobal);
cudaError_t cudaFree(void* address);
cudaError_t cudaMemGetInfo(size_t* available, size_t* total);
cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t width, size_t rows, cudaMemcpyKind kind);
cudaError_t cudaMemset2D(void* to, size_t pitch, int byte, size_t width, size_t rows);
cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned flags = cudaEventDefault);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream = nullptr);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);
#pragma GCC visibility pop

#define OKSIM_API OKSIM_INLINE cudaError_t

// Memory.
template <class Value> OKSIM_API cudaMalloc(Value** address, size_t size) {
  return cudaMalloc((void**)address, size);
}
template <class Value> OKSIM_API cudaMallocAsync(Value** address, size_t size, cudaStream_t) {
  return cudaMalloc(address, size);
}
template <class Value> OKSIM_API cudaMallocManaged(Value** address, size_t size, unsigned = 0) {
  return cudaMallocManaged((void**)address, size);
}
template <class Value> OKSIM_API cudaMallocHost(Value** address, size_t size, unsigned = 0) {
  return cudaMallocManaged(address, size);
}
template <class Value> OKSIM_API cudaHostAlloc(Value** address, size_t size, unsigned) {
  return cudaMallocManaged(address, size);
}
template <class Value> OKSIM_API cudaHostGetDevicePointer(Value** address, void* host, unsigned) {
  return *address = (Value*)host, oksim::status();
}
template <class Value> OKSIM_API cudaMallocPitch(Value** address, size_t* pitch, size_t width,
                                                 size_t rows) {
  *pitch = (width + 511) / 512 * 512;
  return cudaMalloc(address, *pitch * rows);
}
OKSIM_API cudaFreeHost(void* address) { return cudaFree(address); }
OKSIM_API cudaFreeAsync(void* address, cudaStream_t) { return cudaFree(address); }
OKSIM_API cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpy2D(to, size, from, size, size, 1, kind);
}
OKSIM_API cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                          cudaStream_t = nullptr) {
  return cudaMemcpy(to, from, size, kind);
}
OKSIM_API cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                            size_t width, size_t rows, cudaMemcpyKind kind,
                            cudaStream_t = nullptr) {
  return cudaMemcpy2D(to, to_pitch, from, from_pitch, width, rows, kind);
}
OKSIM_API cudaMemset(void* to, int byte, size_t size) {
  return cudaMemset2D(to, size, byte, size, 1);
}
OKSIM_API cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t = nullptr) {
  return cudaMemset(to, byte, size);
}
OKSIM_API cudaHostRegister(void*, size_t, unsigned) { return oksim::status(); }
OKSIM_API cudaHostUnregister(void*) { return oksim::status(); }
OKSIM_API cudaMemPrefetchAsync(const void*, size_t, cudaMemLocation, unsigned,
                               cudaStream_t = nullptr) {
  return oksim::status();
}
OKSIM_API cudaMemPrefetchAsync(const void*, size_t, int, cudaStream_t = nullptr) {
  return oksim::status();
}

// Symbols.
template <class Symbol> OKSIM_API cudaGetSymbolAddress(void** address, const Symbol& symbol) {
  return oksim::find_symbol((const void*)&symbol, address, nullptr);
}
template <class Symbol> OKSIM_API cudaGetSymbolSize(size_t* size, const Symbol& symbol) {
  return oksim::find_symbol((const void*)&symbol, nullptr, size);
}
template <class Symbol>
OKSIM_API cudaMemcpyToSymbol(const Symbol& symbol, const void* from, size_t size, size_t offset = 0,
                             cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  void* address;
  cudaError_t error = cudaGetSymbolAddress(&address, symbol);
  return error ? error : cudaMemcpy((char*)address + offset, from, size, kind);
}
template <class Symbol>
OKSIM_API cudaMemcpyFromSymbol(void* to, const Symbol& symbol, size_t size, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  void* address;
  cudaError_t error = cudaGetSymbolAddress(&address, symbol);
  return error ? error : cudaMemcpy(to, (char*)address + offset, size, kind);
}
template <class Symbol>
OKSIM_API cudaMemcpyToSymbolAsync(const Symbol& symbol, const void* from, size_t size,
                                  size_t offset = 0, cudaMemcpyKind kind = cudaMemcpyHostToDevice,
                                  cudaStream_t = nullptr) {
  return cudaMemcpyToSymbol(symbol, from, size, offset, kind);
}
template <class Symbol>
OKSIM_API cudaMemcpyFromSymbolAsync(void* to, const Symbol& symbol, size_t size, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyDeviceToHost,
                                    cudaStream_t = nullptr) {
  return cudaMemcpyFromSymbol(to, symbol, size, offset, kind);
}

// The device.
OKSIM_API cudaDeviceSynchronize() { return oksim::synchronize(); }
OKSIM_API cudaThreadSynchronize() { return oksim::synchronize(); }
OKSIM_API cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
OKSIM_API cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
OKSIM_API cudaSetDevice(int device) {
  return oksim::status(device ? cudaErrorInvalidDevice : cudaSuccess);
}
OKSIM_API cudaSetDeviceFlags(unsigned) { return oksim::status(); }
OKSIM_API cudaDeviceSetLimit(cudaLimit, size_t) { return oksim::status(); }
OKSIM_API cudaDeviceSetCacheConfig(cudaFuncCache) { return oksim::status(); }
OKSIM_API cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
OKSIM_API cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  if (cudaError_t error = cudaGetDeviceProperties(&properties, device)) return error;
#define OKSIM_CASE(name, field) \
  if (attribute == cudaDevAttr##name) return *value = properties.field, cudaSuccess;
  OKSIM_ATTRIBUTES(OKSIM_CASE)
#undef OKSIM_CASE
  return oksim::status(cudaErrorInvalidValue);
}

// Kernels.
template <class Kernel> OKSIM_API cudaFuncSetCacheConfig(Kernel*, cudaFuncCache) {
  return oksim::status();
}
template <class Kernel> OKSIM_API cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute,
                                                       int value) {
  return attribute == cudaFuncAttributeMaxDynamicSharedMemorySize
             ? oksim::set_shared_limit((const void*)kernel, value)
             : oksim::status();
}
template <class Kernel> OKSIM_API cudaOccupancyMaxActiveBlocksPerMultiprocessor(
    int* blocks, Kernel kernel, int threads, size_t shared_bytes) {
  return oksim::occupancy(blocks, (const void*)kernel, threads, shared_bytes);
}
// Registers are not modelled, so the largest block allowed is always the best.
template <class Kernel> OKSIM_API cudaOccupancyMaxPotentialBlockSize(int* grid, int* threads,
                                                                     Kernel kernel,
                                                                     size_t shared_bytes = 0,
                                                                     int most_threads = 0) {
  int blocks = 0;
  *threads = most_threads > 0 && most_threads < 1024 ? most_threads : 1024;
  cudaError_t error =
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, *threads, shared_bytes);
  cudaDeviceGetAttribute(grid, cudaDevAttrMultiProcessorCount, 0);
  *grid *= blocks;
  return error;
}

// Streams and events.
inline cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  static size_t last = 2;
  return *stream = cudaStream_t(__atomic_add_fetch(&last, 1, __ATOMIC_RELAXED)), oksim::status();
}
OKSIM_API cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}
OKSIM_API cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
OKSIM_API cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}
OKSIM_API cudaStreamDestroy(cudaStream_t) { return oksim::status(); }
OKSIM_API cudaStreamSynchronize(cudaStream_t) { return oksim::synchronize(); }
OKSIM_API cudaStreamQuery(cudaStream_t) { return oksim::status(); }
OKSIM_API cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned = 0) { return oksim::status(); }
OKSIM_API cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* data) {
  return function(data), oksim::status();
}
OKSIM_API cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data,
                                unsigned) {
  return function(stream, oksim::status(), data), oksim::status();
}
OKSIM_API cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return cudaEventCreate(event, flags);
}
OKSIM_API cudaEventSynchronize(cudaEvent_t) { return oksim::synchronize(); }
OKSIM_API cudaEventQuery(cudaEvent_t) { return oksim::status(); }
OKSIM_API cudaProfilerStart() { return oksim::status(); }
OKSIM_API cudaProfilerStop() { return oksim::status(); }
