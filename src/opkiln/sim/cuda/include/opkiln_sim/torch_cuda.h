// PyTorch's C++ API for CUDA's streams, guards and errors. The real one calls NVIDIA's runtime, so
// the headers in ../pytorch/ put this in its place. All else of PyTorch's is the real header.
#pragma once
#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#if __has_include(<cublas_v2.h>)
#include <cublas_v2.h>
#endif

#define C10_CUDA_CHECK(call)                                                                  \
  do {                                                                                        \
    const cudaError_t oksim_error = (call);                                                   \
    TORCH_CHECK(oksim_error == cudaSuccess, "CUDA error: ", cudaGetErrorString(oksim_error)); \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define TORCH_CUDABLAS_CHECK(call) \
  TORCH_CHECK((call) == CUBLAS_STATUS_SUCCESS, "CUDA error in " #call)

namespace c10::cuda {

// PyTorch's streams are all the simulator's default stream.
class CUDAStream {
 public:
  explicit CUDAStream(Stream stream) : stream_(stream) {}
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return nullptr; }
  Stream unwrap() const { return stream_; }
  operator Stream() const { return stream_; }
  StreamId id() const { return stream_.id(); }
  Device device() const { return stream_.device(); }
  DeviceIndex device_index() const { return stream_.device_index(); }
  bool query() const { return true; }
  void synchronize() const { C10_CUDA_CHECK(cudaStreamSynchronize(nullptr)); }
  bool operator==(const CUDAStream& other) const { return stream_ == other.stream_; }

 private:
  Stream stream_;
};
inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) {
  return CUDAStream(impl::VirtualGuardImpl(kCUDA).getStream({kCUDA, 0}));
}
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) {
  return CUDAStream(Stream(Stream::DEFAULT, {kCUDA, 0}));
}
inline CUDAStream getStreamFromPool(bool = false, DeviceIndex = -1) {
  return CUDAStream(impl::VirtualGuardImpl(kCUDA).getNewStream({kCUDA, 0}));
}
inline void setCurrentCUDAStream(CUDAStream stream) {
  impl::VirtualGuardImpl(kCUDA).exchangeStream(stream);
}

inline Device require_cuda(Device device) {
  TORCH_CHECK(device.is_cuda(),
              "CUDAGuardImpl initialized with non-CUDA DeviceType: ", device.type());
  return device;
}
struct CUDAGuard : DeviceGuard {
  explicit CUDAGuard(Device device) : DeviceGuard(require_cuda(device)) {}
  explicit CUDAGuard(DeviceIndex index) : DeviceGuard({kCUDA, index}) {}
};
struct OptionalCUDAGuard : OptionalDeviceGuard {
  OptionalCUDAGuard() = default;
  explicit OptionalCUDAGuard(std::optional<Device> device) {
    if (device) set_device(*device);
  }
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) {
    if (index) set_index(*index);
  }
  void set_device(Device device) { reset_device(require_cuda(device)); }
  void set_index(DeviceIndex index) { reset_device({kCUDA, index}); }
};
using CUDAStreamGuard = StreamGuard;

inline DeviceIndex device_count() { return 1; }
inline DeviceIndex current_device() { return 0; }
inline void set_device(DeviceIndex index) { C10_CUDA_CHECK(cudaSetDevice(index)); }
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

}  // namespace c10::cuda

namespace at::cuda {

using namespace c10::cuda;

inline bool is_available() { return true; }
inline int warp_size() { return 32; }
inline cudaDeviceProp* getDeviceProperties(DeviceIndex index) {
  static cudaDeviceProp properties;
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
  return &properties;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }

#if __has_include(<cublas_v2.h>)
inline cublasHandle_t getCurrentCUDABlasHandle() {
  static cublasHandle_t handle;
  if (!handle) TORCH_CUDABLAS_CHECK(cublasCreate(&handle));
  return handle;
}
#endif

}  // namespace at::cuda
