// The names and texts of the errors that the simulator gives, or that programs often ask about.
#pragma once
#include "opkiln_sim/abi.h"

namespace oksim {

struct ErrorText {
  const char *name, *text;
};

inline ErrorText describe(cudaError_t error) {
  switch (error) {
#define OKSIM_CASE(name, text) \
  case name:                   \
    return {#name, text};
    OKSIM_CASE(cudaSuccess, "no error")
    OKSIM_CASE(cudaErrorInvalidValue, "invalid argument")
    OKSIM_CASE(cudaErrorMemoryAllocation, "out of memory")
    OKSIM_CASE(cudaErrorInitializationError, "initialization error")
    OKSIM_CASE(cudaErrorInvalidConfiguration, "invalid configuration argument")
    OKSIM_CASE(cudaErrorInvalidPitchValue, "invalid pitch argument")
    OKSIM_CASE(cudaErrorInvalidSymbol, "invalid device symbol")
    OKSIM_CASE(cudaErrorInvalidDevicePointer, "invalid device pointer")
    OKSIM_CASE(cudaErrorInvalidMemcpyDirection, "invalid copy direction for memcpy")
    OKSIM_CASE(cudaErrorInsufficientDriver, "the CUDA driver is too old")
    OKSIM_CASE(cudaErrorMissingConfiguration, "__global__ function call is not configured")
    OKSIM_CASE(cudaErrorInvalidDeviceFunction, "invalid device function")
    OKSIM_CASE(cudaErrorNoDevice, "no CUDA-capable device is detected")
    OKSIM_CASE(cudaErrorInvalidDevice, "invalid device ordinal")
    OKSIM_CASE(cudaErrorInvalidResourceHandle, "invalid resource handle")
    OKSIM_CASE(cudaErrorNotReady, "device not ready")
    OKSIM_CASE(cudaErrorIllegalAddress, "an illegal memory access was encountered")
    OKSIM_CASE(cudaErrorLaunchOutOfResources, "too many resources requested for launch")
    OKSIM_CASE(cudaErrorLaunchTimeout, "the launch timed out and was terminated")
    OKSIM_CASE(cudaErrorAssert, "device-side assert triggered")
    OKSIM_CASE(cudaErrorIllegalInstruction, "an illegal instruction was encountered")
    OKSIM_CASE(cudaErrorMisalignedAddress, "misaligned address")
    OKSIM_CASE(cudaErrorLaunchFailure, "unspecified launch failure")
    OKSIM_CASE(cudaErrorNotSupported, "operation not supported")
    OKSIM_CASE(cudaErrorInvalidClusterSize, "cluster misconfiguration")
    OKSIM_CASE(cudaErrorUnknown, "unknown error")
    OKSIM_CASE(cudaErrorInvalidChannelDescriptor, "invalid channel descriptor")
    OKSIM_CASE(cudaErrorIllegalState, "the operation cannot be performed in the present state")
    OKSIM_CASE(cudaErrorHostMemoryAlreadyRegistered, "the memory is already registered")
    OKSIM_CASE(cudaErrorHostMemoryNotRegistered, "the memory is not registered")
    OKSIM_CASE(cudaErrorCooperativeLaunchTooLarge, "too many blocks in cooperative launch")
    OKSIM_CASE(cudaErrorStreamCaptureUnsupported,
               "operation not permitted when stream is capturing")
    OKSIM_CASE(cudaErrorGraphExecUpdateFailure, "the graph update was not performed")
#undef OKSIM_CASE
    default:
      return {"unrecognized error code", "unrecognized error code"};
  }
}

}  // namespace oksim
