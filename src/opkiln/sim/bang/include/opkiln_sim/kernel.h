// BANG C's keywords and built-in variables, and what rewrite.py turns kernels into.
//
// passes.py defines kPass and kUnit, ahead of the preprocessed text.
#pragma once
#include <string.h>

#include <type_traits>
#include <typeinfo>
#include <utility>

#include "abi.h"
#include "numbers.h"

#define __BANG__ 1
#define __BANG_ARCH__ OKSIM_ARCH
#define __OPKILN_SIMULATOR__ 1
#define __MLU_NRAM_SIZE__ (OKSIM_ARCH == 372 ? 768 : 512)
#define __MLU_WRAM_SIZE__ (OKSIM_ARCH == 372 ? 1024 : 512)
#define __MLU_SRAM_SIZE__ (OKSIM_ARCH == 372 ? 4096 : 2048)

// A user's helpers are inlined, as cncc does it, so that each call has counts of its own.
#ifdef OKSIM_USERS_CODE
#define OKSIM_FLATTEN __attribute__((flatten))
#else
#define OKSIM_FLATTEN
#endif

// These keywords stay as they are, for rewrite.py to find. To cncc they are macros, which portable
// headers test for.
#define __mlu_entry__ __mlu_entry__
#define __mlu_global__ __mlu_global__
#define __mlu_func__ __mlu_func__
#define __mlu_host__ __mlu_host__
#define __mlu_device__ __mlu_device__

#define __mlu_builtin__
#define __restrict__
#define __bang_printf printf

namespace oksim::builtin {
extern const int taskId, taskIdX, taskIdY, taskIdZ, taskDim, taskDimX, taskDimY, taskDimZ;
extern const int coreId, coreDim, clusterId, clusterDim;
}  // namespace oksim::builtin
using namespace oksim::builtin;

inline bool __is_mpu() { return coreId == 0x80; }
inline bool __is_ipu() { return coreId != 0x80; }

namespace oksim {

static const int module_added = add_module(&module_added, kPass == kHost);

OKSIM_INLINE void configure(cnrtDim3_t dim, cnrtFunctionType_t type, cnrtQueue_t = nullptr) {
#ifdef OKSIM_TASK_TYPE
  type = OKSIM_TASK_TYPE;
#endif
  set_configuration(dim, type);
}

// Each task gets its own copy of the parameters.
template <class Body>
OKSIM_FLATTEN void run_task(const void* parameters) {
  Body body = *static_cast<const Body*>(parameters);
  body();
}

// The device's pass enters each kernel under the name of its body's type, as the program starts.
template <class Body>
struct Entry {
  __attribute__((constructor)) static void enter() {
    task_named(kUnit, typeid(Body).name()) = run_task<Body>;
  }
};

// The body of a kernel becomes `body`, so that calling the function is launching it.
template <class Body>
OKSIM_INLINE void kernel(const char* name, int arch, const Body& body) {
  if constexpr (kPass == kDevice) (void)&Entry<Body>::enter;
  if constexpr (kPass == kHost)
    run_kernel({name, arch, task_named(kUnit, typeid(Body).name()), &body});
  if constexpr (kPass == kBoth) run_kernel({name, arch, run_task<Body>, &body});
}

// An on-chip variable becomes a reference to this one's.
template <class T>
struct OnChip {
  static constexpr bool kHasSize = !std::is_array_v<T> || std::extent_v<T>;
  static constexpr size_t kBytes = kHasSize * sizeof(std::conditional_t<kHasSize, T, char>);
  T& variable;

  OKSIM_INLINE explicit OnChip(Declaration declaration, T* initial = nullptr)
      : variable(*static_cast<T*>(declare(declaration, kBytes, (const void*)initial))) {}
};

template <class... Parameters, size_t... kAt>
void unpack(void (*kernel)(Parameters...), void** arguments, std::index_sequence<kAt...>) {
  kernel(*static_cast<Parameters*>(arguments[kAt])...);
}

// cnrtInvokeKernel gets only an address, so a kernel whose address is taken leaves its types here.
template <class... Parameters>
auto& invocable(void (&kernel)(Parameters...)) {
  add_invoker((void*)kernel, [](void* address, void** arguments) {
    unpack((void (*)(Parameters...))address, arguments, std::index_sequence_for<Parameters...>());
  });
  return kernel;
}

template <class T>
constexpr Type type_of() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, half>) {
    return Type::kHalf;
  } else if constexpr (std::is_same_v<U, bfloat16_t>) {
    return Type::kBfloat16;
  } else if constexpr (std::is_integral_v<U>) {
    return Type(int(Type::kI8) + 2 * __builtin_ctz(sizeof(U)) + std::is_unsigned_v<U>);
  } else {
    static_assert(std::is_same_v<U, float>, "a vector holds float, half, bfloat16_t or integers");
    return Type::kFloat;
  }
}

template <class T>
using Same = std::enable_if_t<true, T>;  // a parameter from which T is not deduced

template <class T>
OKSIM_INLINE Operand vector(const T* at, long long period = -1) {
  return {at, type_of<T>(), 0, false, period};
}

// For intrinsics that move elements and keep every bit.
template <class T>
OKSIM_INLINE Operand bits(const T* at, long long period = -1) {
  static_assert(sizeof(T) <= 4, "an element has 1, 2 or 4 bytes");
  return {at, Type(int(Type::kU8) + sizeof(T) / 2 * 2), 0, false, period};
}

template <class T>
OKSIM_INLINE Operand number(T value) {
  return {nullptr, type_of<T>(), double(value)};
}

template <class T, class V>
OKSIM_INLINE Operand vector_or_number(V value, long long period = -1) {
  if constexpr (std::is_pointer_v<V>)
    return vector<T>(value, period);
  else
    return number(T(value));
}

template <class T>
OKSIM_INLINE Operand stretched(const T* at, unsigned n, unsigned times) {
  return {at, type_of<T>(), 0, false, n, times};
}

// Arithmetic in bfloat16 came later than the rest.
template <class T>
constexpr int since(int arch = 372) {
  return std::is_same_v<T, bfloat16_t> ? 592 : arch;
}

}  // namespace oksim
