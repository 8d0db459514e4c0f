// CUDA's built-in variables, and what rewrite.py turns kernels into.
#pragma once
#include "ptx.h"

#ifdef __CUDA_ARCH__
extern OKSIM_PER_WORKER const uint3 threadIdx asm("oksim_thread_index");
extern OKSIM_PER_WORKER const uint3 blockIdx asm("oksim_block_index");
#else
// The host's build names them only in code that never runs.
extern const uint3 threadIdx, blockIdx;
#endif
extern const dim3 blockDim asm("oksim_block_size"), gridDim asm("oksim_grid_size");
constexpr int warpSize = 32;

inline thread_local char oksim_shared_anchor;

namespace oksim {

inline constexpr Card kCard{OKSIM_CARD};
inline const int module_added = add_module(&kCard, OKSIM_HAS_HOST_CODE);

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

// In the host's build a kernel is only a stub, which linking.py replaces. It has to seem to use its
// parameters, or its callers might not pass them.
struct Stub {};
template <class Body>
OKSIM_INLINE void kernel(const char*, Stub, const Body& body) {
  not_built_for_device(&body);
}

// What an `extern __shared__` array is bound to.
struct DynamicShared {
  template <class Array>
  operator Array&() const {
    return *static_cast<Array*>(dynamic_shared());
  }
};

}  // namespace oksim
