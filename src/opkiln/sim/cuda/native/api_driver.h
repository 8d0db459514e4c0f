// The few calls of the driver API that programs for the runtime API use, above all for tensor maps.
#pragma once
#include <dlfcn.h>
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "api_device.h"
#include "ptx/tensor_maps.h"

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  using namespace oksim;
  if (card_for(OKSIM_CALLER).arch < 90)
    fail_unsupported(OKSIM_CALLER, "a tensor map, which needs sm_90", "pass --arch sm_90");
  if (interleave || type > CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 || swizzle > CU_TENSOR_MAP_SWIZZLE_128B)
    fail_unsupported(
        OKSIM_CALLER,
        "an interleaving, data type or swizzle of tensor map that the simulator does not model");
  const char* fault = ptx::encode_tensor_map(map, type, rank, uintptr_t(address), (const u64*)sizes,
                                             (const u64*)strides, box, steps, swizzle, fill);
  if (Finding finding{"bad-launch", kError, OKSIM_CALLER}; fault && report.is_new(finding))
    report.add(finding, std::string("cuTensorMapEncodeTiled fails: ") + fault, "");
  return fault ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  Dl_info runtime;
  dladdr(reinterpret_cast<void*>(&oksim::unsupported), &runtime);
  if (!(*function = dlsym(dlopen(runtime.dli_fname, RTLD_NOLOAD | RTLD_LAZY), name)))
    oksim::fail_unsupported(OKSIM_CALLER,
                            oksim::format("%s, which the simulator does not model", name));
  if (result) *result = cudaDriverEntryPointSuccess;
  return oksim::status();
}
OKSIM_EXPORT cudaError_t cudaGetDriverEntryPoint(const char* name, void** function,
                                                 unsigned long long flags,
                                                 cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}

// The two APIs number their common errors and the device's attributes alike.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice* device, int number) {
  return CUresult(oksim::answer(device, 0, number));
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_SUCCESS               ? "CUDA_SUCCESS"
          : error == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE"
                                              : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
