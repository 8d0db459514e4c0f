// CUDA's keywords and built-in variables, and what rewrite.py turns kernels into.
//
// __global__, __shared__ and __launch_bounds__ are no macros: rewrite.py looks for them.
#pragma once
#include "abi.h"

#define __CUDACC__ 1
#define __CUDA_ARCH__ 800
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
extern const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
constexpr int warpSize = 32;
}  // namespace oksim::builtin
using namespace oksim::builtin;

inline thread_local char oksim_shared_anchor;

namespace oksim {

static const int module_added = add_module(&module_added);

// Each thread gets its own copy of the parameters. As on a GPU, all that it calls is inlined.
template <class Body>
__attribute__((flatten)) void run_thread(const void* parameters) {
  Body body = *static_cast<const Body*>(parameters);
  body();
}

constexpr unsigned launch_bounds(unsigned threads = 1024, unsigned = 0, unsigned = 0) {
  return threads;
}

// The body of a __global__ function becomes `body`, so that calling the function is launching it.
template <class Body>
OKSIM_INLINE void kernel(const char* name, unsigned most_threads, const Body& body) {
  run_kernel({name, most_threads, run_thread<Body>, &body, sizeof body, &oksim_shared_anchor});
}

// What an `extern __shared__` array is bound to.
struct DynamicShared {
  template <class Array>
  operator Array&() const {
    return *static_cast<Array*>(dynamic_shared());
  }
};

}  // namespace oksim
