// What CUDA 12 had and 13 removed. Whether a program may still use it is for the user's nvcc to
// say.
#pragma once
#include <cuda_runtime.h>

inline cudaError_t cudaThreadSynchronize() { return cudaDeviceSynchronize(); }
inline cudaError_t cudaThreadExit() { return cudaDeviceReset(); }
inline cudaError_t cudaMemPrefetchAsync(const void*, size_t, int, cudaStream_t = nullptr) {
  return cudaPeekAtLastError();
}
inline cudaError_t cudaMemAdvise(const void*, size_t, cudaMemoryAdvise, int) {
  return cudaPeekAtLastError();
}

// The fields that the device's properties have lost. The macro gives them only to .cu files that
// name one, since it changes the type in a function's signature.
#ifdef OKSIM_OLD_PROPERTIES
struct OldDeviceProp : cudaDeviceProp {
  int clockRate, memoryClockRate, deviceOverlap, computeMode, kernelExecTimeoutEnabled;
};
inline cudaError_t cudaGetDeviceProperties(OldDeviceProp* to, int device) {
  *to = {{}, 0, 0, 1, cudaComputeModeDefault, 0};
  cudaDeviceGetAttribute(&to->clockRate, cudaDevAttrClockRate, device);
  cudaDeviceGetAttribute(&to->memoryClockRate, cudaDevAttrMemoryClockRate, device);
  return cudaGetDeviceProperties(static_cast<cudaDeviceProp*>(to), device);
}
#define cudaDeviceProp OldDeviceProp
#endif
