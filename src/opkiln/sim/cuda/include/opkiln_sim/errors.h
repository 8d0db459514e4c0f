// The error codes of the runtime API that the simulator gives, or that programs often name.
#pragma once

#define OKSIM_ERRORS(ROW)                                                            \
  ROW(cudaSuccess, 0, "no error")                                                    \
  ROW(cudaErrorInvalidValue, 1, "invalid argument")                                  \
  ROW(cudaErrorMemoryAllocation, 2, "out of memory")                                 \
  ROW(cudaErrorInitializationError, 3, "initialization error")                       \
  ROW(cudaErrorInvalidConfiguration, 9, "invalid configuration argument")            \
  ROW(cudaErrorInvalidPitchValue, 12, "invalid pitch argument")                      \
  ROW(cudaErrorInvalidSymbol, 13, "invalid device symbol")                           \
  ROW(cudaErrorInvalidDevicePointer, 17, "invalid device pointer")                   \
  ROW(cudaErrorInvalidMemcpyDirection, 21, "invalid copy direction for memcpy")      \
  ROW(cudaErrorInsufficientDriver, 35, "the CUDA driver is too old")                 \
  ROW(cudaErrorInvalidDeviceFunction, 98, "invalid device function")                 \
  ROW(cudaErrorNoDevice, 100, "no CUDA-capable device is detected")                  \
  ROW(cudaErrorInvalidDevice, 101, "invalid device ordinal")                         \
  ROW(cudaErrorInvalidResourceHandle, 400, "invalid resource handle")                \
  ROW(cudaErrorNotReady, 600, "device not ready")                                    \
  ROW(cudaErrorIllegalAddress, 700, "an illegal memory access was encountered")      \
  ROW(cudaErrorLaunchOutOfResources, 701, "too many resources requested for launch") \
  ROW(cudaErrorLaunchTimeout, 702, "the launch timed out and was terminated")        \
  ROW(cudaErrorAssert, 710, "device-side assert triggered")                          \
  ROW(cudaErrorIllegalInstruction, 715, "an illegal instruction was encountered")    \
  ROW(cudaErrorMisalignedAddress, 716, "misaligned address")                         \
  ROW(cudaErrorLaunchFailure, 719, "unspecified launch failure")                     \
  ROW(cudaErrorNotSupported, 801, "operation not supported")                         \
  ROW(cudaErrorInvalidClusterSize, 912, "cluster misconfiguration")                  \
  ROW(cudaErrorUnknown, 999, "unknown error")

#define OKSIM_ENUMERATOR(name, code, text) name = code,
typedef enum cudaError { OKSIM_ERRORS(OKSIM_ENUMERATOR) } cudaError_t;
#undef OKSIM_ENUMERATOR
