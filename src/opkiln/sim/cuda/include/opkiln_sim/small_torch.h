// The part of PyTorch's C++ API that a kernel's host code and its bindings commonly use.
//
// Tensors belong to Python, which makes new ones on request. Code that needs more fails to compile,
// and is then built against PyTorch's own headers.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <limits>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace at {

using Half = __half;
using BFloat16 = __nv_bfloat16;
using Error = std::runtime_error;

// In the order of `_DTYPES` in small_extension.py.
#define OKSIM_SCALAR_TYPES(X)                                                                  \
  X(uint8_t, Byte, UInt8) X(int8_t, Char, Int8) X(int16_t, Short, Int16) X(int, Int, Int32)    \
  X(int64_t, Long, Int64) X(at::Half, Half, Float16) X(float, Float, Float32)                  \
  X(double, Double, Float64) X(bool, Bool, Boolean) X(at::BFloat16, BFloat16, Brain16)
#define OKSIM_ENUMERATOR(T, name, other) name,
enum class ScalarType { OKSIM_SCALAR_TYPES(OKSIM_ENUMERATOR) };
using Dtype = ScalarType;
template <class T> constexpr ScalarType kTypeOf = ScalarType(-1);
#define OKSIM_CONSTANTS(T, name, other)                                 \
  constexpr ScalarType k##name = ScalarType::name, k##other = k##name; \
  template <> inline constexpr ScalarType kTypeOf<T> = k##name;
OKSIM_SCALAR_TYPES(OKSIM_CONSTANTS)

inline std::ostream& operator<<(std::ostream& out, ScalarType type) {
#define OKSIM_NAME(T, name, other) #name,
  const char* names[] = {OKSIM_SCALAR_TYPES(OKSIM_NAME)};
  return out << names[int(type)];
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

enum DeviceType { kCPU, kCUDA };
struct Device {
  DeviceType kind;
  Device(DeviceType kind = kCUDA, int = 0) : kind(kind) {}
  DeviceType type() const { return kind; }
  bool is_cuda() const { return kind == kCUDA; }
  bool is_cpu() const { return kind == kCPU; }
  int index() const { return 0; }
  friend bool operator==(Device a, Device b) { return a.kind == b.kind; }
  friend bool operator!=(Device a, Device b) { return a.kind != b.kind; }
};

// What is not set is -1.
struct TensorOptions {
  ScalarType type = ScalarType(-1);
  int is_cuda = -1;
  TensorOptions() = default;
  TensorOptions(ScalarType type, int is_cuda = -1) : type(type), is_cuda(is_cuda) {}
  TensorOptions(Device device) : is_cuda(device.is_cuda()) {}
  TensorOptions(DeviceType kind) : is_cuda(kind == kCUDA) {}
  TensorOptions dtype(ScalarType other) const { return {other, is_cuda}; }
  TensorOptions device(Device other, int = 0) const { return {type, other.is_cuda()}; }
  ScalarType dtype() const { return type == ScalarType(-1) ? kFloat : type; }
  Device device() const { return is_cuda == 1 ? kCUDA : kCPU; }
};
inline TensorOptions dtype(ScalarType type) { return type; }
inline TensorOptions device(Device device) { return device; }
inline std::ostream& operator<<(std::ostream& out, const TensorOptions& options) {
  return out << "TensorOptions(dtype=" << options.dtype()
             << ", device=" << (options.device().is_cuda() ? "cuda:0" : "cpu") << ")";
}

struct IntArrayRef : std::vector<int64_t> {
  IntArrayRef(std::initializer_list<int64_t> sizes) : vector(sizes) {}
  IntArrayRef(std::vector<int64_t> sizes) : vector(std::move(sizes)) {}
  IntArrayRef(int64_t size) : vector(1, size) {}
  std::vector<int64_t> vec() const { return *this; }
};
inline std::ostream& operator<<(std::ostream& out, const IntArrayRef& sizes) {
  for (size_t i = 0; i < sizes.size(); ++i) out << (i ? ", " : "[") << sizes[i];
  return out << (sizes.empty() ? "[]" : "]");
}

// A number or a tensor, as it crosses to and from Python: `_Value` in small_extension.py.
struct Value {
  int64_t kind;  // 'n'one, 'b'ool, 'i'nteger, 'f'loat or 't'ensor
  int64_t integer;
  double number;
  void* data;
  int64_t handle, dtype, is_cuda, rank, sizes[16], strides[16];
};
// Python turns the request into the answer. It returns 0 if it could.
inline int (*ask_python)(const char* method, Value* request);

class Tensor {
 public:
  Value value{'n'};

  bool defined() const { return value.kind == 't'; }
  bool is_cuda() const { return value.is_cuda; }
  bool is_cpu() const { return !is_cuda(); }
  Device device() const { return is_cuda() ? kCUDA : kCPU; }
  int get_device() const { return is_cuda() ? 0 : -1; }
  ScalarType scalar_type() const { return ScalarType(value.dtype); }
  ScalarType dtype() const { return scalar_type(); }
  TensorOptions options() const { return {scalar_type(), is_cuda()}; }
  struct Type {
    ScalarType scalar;
    bool cuda;
    bool is_cuda() const { return cuda; }
    operator ScalarType() const { return scalar; }
  };
  Type type() const { return {scalar_type(), is_cuda()}; }

  int64_t dim() const { return value.rank; }
  int64_t size(int64_t dim) const { return value.sizes[wrapped(dim)]; }
  int64_t stride(int64_t dim) const { return value.strides[wrapped(dim)]; }
  IntArrayRef sizes() const { return std::vector(value.sizes, value.sizes + value.rank); }
  IntArrayRef strides() const { return std::vector(value.strides, value.strides + value.rank); }
  int64_t element_size() const { return value.integer; }
  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : sizes()) count *= size;
    return count;
  }
  bool is_floating_point() const {
    ScalarType type = scalar_type();
    return type == kFloat || type == kDouble || type == kHalf || type == kBFloat16;
  }
  bool is_contiguous() const { return value.number != 0; }

  void* data_ptr() const { return value.data; }
  template <class T>
  T* data_ptr() const {
    if (kTypeOf<std::remove_const_t<T>> != scalar_type())
      fail("expected scalar type ", kTypeOf<std::remove_const_t<T>>, " but found ", scalar_type());
    return static_cast<T*>(value.data);
  }
  template <class T> T* data() const { return data_ptr<T>(); }
  template <class T> T* mutable_data_ptr() const { return data_ptr<T>(); }
  template <class T> const T* const_data_ptr() const { return data_ptr<T>(); }

  Tensor contiguous() const { return asking("contiguous", sizes()); }
  Tensor clone() const { return asking("clone", sizes()); }
  Tensor view(IntArrayRef sizes) const { return asking("view", sizes); }
  Tensor reshape(IntArrayRef sizes) const { return asking("reshape", sizes); }
  Tensor to(TensorOptions options) const { return asking("to", sizes(), options); }
  Tensor fill_(double number) const { return asking("fill_", sizes(), {}, number); }
  Tensor zero_() const { return fill_(0); }

  Tensor asking(const char* method, IntArrayRef sizes, TensorOptions options = {},
                double number = 0) const {
    if (sizes.size() > 16) fail("a tensor has at most 16 dimensions");
    Tensor result = *this;
    Value& request = result.value;
    request.rank = sizes.size(), request.number = number;
    request.dtype = options.type != ScalarType(-1) ? int(options.type) : defined() ? value.dtype : int(kFloat);
    if (options.is_cuda != -1) request.is_cuda = options.is_cuda;
    std::copy(sizes.begin(), sizes.end(), request.sizes);
    if (ask_python(method, &request)) fail(method, " failed for the sizes ", sizes);
    return result;
  }

 private:
  int64_t wrapped(int64_t dim) const {
    if (dim < -value.rank || dim >= value.rank) fail("dimension ", dim, " is out of range");
    return dim < 0 ? dim + value.rank : dim;
  }
};

inline Tensor empty(IntArrayRef sizes, TensorOptions o = {}) { return Tensor().asking("empty", sizes, o); }
inline Tensor full(IntArrayRef sizes, double x, TensorOptions o = {}) { return empty(sizes, o).fill_(x); }
inline Tensor zeros(IntArrayRef sizes, TensorOptions o = {}) { return full(sizes, 0, o); }
inline Tensor ones(IntArrayRef sizes, TensorOptions o = {}) { return full(sizes, 1, o); }
inline Tensor empty_like(const Tensor& x, TensorOptions o = {}) { return x.asking("empty_like", x.sizes(), o); }
inline Tensor zeros_like(const Tensor& x, TensorOptions o = {}) { return empty_like(x, o).fill_(0); }
inline Tensor ones_like(const Tensor& x, TensorOptions o = {}) { return empty_like(x, o).fill_(1); }
inline Device device_of(const Tensor& x) { return x.device(); }

namespace cuda {
struct CUDAStream {
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return nullptr; }
};
inline CUDAStream getCurrentCUDAStream(int = 0) { return {}; }
struct CUDAGuard {
  CUDAGuard(Device) {}
  CUDAGuard(int) {}
};
using OptionalCUDAGuard = CUDAGuard;
}  // namespace cuda

}  // namespace at

namespace torch {
using namespace at;
template <class Function> Function wrap_pybind_function(Function function) { return function; }
}  // namespace torch
namespace c10 { using namespace at; }

#define TORCH_CHECK(condition, ...)                                                         \
  do {                                                                                      \
    if (!(condition)) at::fail("Expected " #condition " to be true. ", ##__VA_ARGS__);      \
  } while (0)
#define AT_ASSERTM TORCH_CHECK
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define C10_CUDA_CHECK(call)                                                                \
  do {                                                                                      \
    if (cudaError_t error = (call)) at::fail("CUDA error: ", cudaGetErrorString(error));    \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

#define OKSIM_CASE(T, ...)              \
  if (oksim_type == at::kTypeOf<T>) {   \
    using scalar_t = T;                 \
    return __VA_ARGS__();               \
  }
#define OKSIM_DISPATCH(type, name, cases)                                \
  [&] {                                                                  \
    const at::ScalarType oksim_type = type;                              \
    cases at::fail(name, " is not implemented for ", oksim_type);        \
  }()
#define OKSIM_FLOATS(...) OKSIM_CASE(float, __VA_ARGS__) OKSIM_CASE(double, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES(type, name, ...) OKSIM_DISPATCH(type, name, OKSIM_FLOATS(__VA_ARGS__))
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(type, name, ...) \
  OKSIM_DISPATCH(type, name, OKSIM_FLOATS(__VA_ARGS__) OKSIM_CASE(at::Half, __VA_ARGS__))
#define AT_DISPATCH_FLOATING_TYPES_AND2(first, second, type, name, ...)                       \
  OKSIM_DISPATCH(type, name, static_assert((first == at::kHalf && second == at::kBFloat16) || \
                                           (first == at::kBFloat16 && second == at::kHalf));  \
                 OKSIM_FLOATS(__VA_ARGS__) OKSIM_CASE(at::Half, __VA_ARGS__)                  \
                 OKSIM_CASE(at::BFloat16, __VA_ARGS__))

#include "opkiln_sim/bindings.h"
