// CUDA's keywords and built-in variables, and what rewrite.py turns kernels into.
//
// __global__, __shared__, __launch_bounds__ and __cluster_dims__ are no macros: rewrite.py looks for them.
#pragma once
#include "ptx.h"

#define __CUDACC__ 1
#define __CUDA_ARCH__ OKSIM_TIMES_TEN(OKSIM_ARCH)
#define OKSIM_TIMES_TEN(arch) OKSIM_JOIN(arch, 0)
#define OKSIM_JOIN(a, b) a##b
#define __OPKILN_SIMULATOR__ 1

#define __host__
#define __device__
#define __constant__
#define __managed__
#define __grid_constant__
#define __noinline__
#define __forceinline__ OKSIM_INLINE
#define __align__(bytes) __attribute__((aligned(bytes)))
// The host compiler would take it as a promise that no other thread writes during a barrier.
#define __restrict__
#ifndef __clang__
#define __builtin_assume(condition) void(0)
#endif

namespace oksim::builtin {
extern OKSIM_PER_WORKER const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
constexpr int warpSize = 32;
}  // namespace oksim::builtin
using namespace oksim::builtin;

inline thread_local char oksim_shared_anchor;

namespace oksim {

inline constexpr Card kCard{OKSIM_CARD};
inline const int module_added = add_module(&kCard);

inline const char* shared_anchor() { return &oksim_shared_anchor; }

// Each thread gets its own copy of the parameters. As on a GPU, all that it calls is inlined.
template <class Body>
__attribute__((flatten)) void run_thread(const void* parameters) {
  alignas(Body) char copy[sizeof(Body)];
  __builtin_memcpy(copy, parameters, sizeof copy);
  (*reinterpret_cast<Body*>(copy))();
}

constexpr unsigned launch_bounds(unsigned threads = 1024, unsigned = 0, unsigned = 0) {
  return threads;
}

// Calls a kernel with an array of pointers to its arguments, as cudaLaunchKernel has them.
template <class Signature> struct Caller;
template <class... Parameters>
struct Caller<void(Parameters...)> {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters&... arguments) { kernel(arguments...); }
  };
  static void call(const void* kernel, void** arguments) {
    // Braces evaluate from left to right.
    Call{(void (*)(Parameters...))kernel, *static_cast<Parameters*>(*arguments++)...};
  }
};

// The body of a __global__ function becomes `body`, so that calling the function is launching it.
template <class Body>
OKSIM_INLINE void kernel(const char* name, const KernelTraits& traits, const Body& body) {
  run_kernel({name, &traits, run_thread<Body>, &body, sizeof body, shared_anchor});
}

// What an `extern __shared__` array is bound to.
struct DynamicShared {
  template <class Array>
  operator Array&() const {
    return *static_cast<Array*>(dynamic_shared());
  }
};

}  // namespace oksim
