// What compiled CUDA code calls in the simulator's runtime. Both sides include this file.
#pragma once
#include <stddef.h>

#include "errors.h"
#include "opkiln_sim/sixteen_bits.h"

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

typedef struct CUstream_st* cudaStream_t;

// Each thread of the host that runs blocks has its own.
#define OKSIM_PER_WORKER __thread __attribute__((tls_model("initial-exec")))

#pragma GCC visibility push(default)
namespace oksim {

// cards.py has the numbers.
struct Card {
  int arch, processors, threads_per_processor, blocks_per_processor;
  int shared_kib_per_processor, most_shared_kib, l2_mib;
  int clock_mhz, memory_clock_mhz, memory_bus_bits;
};

// What stands between <<< and >>>. The next kernel that is called takes it.
void configure(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);
void configure_cluster(dim3 blocks);  // for a plan, which may ask for up to 16

// What a kernel's declaration says. The runtime finds it by its name, oksim_traits.
struct KernelTraits {
  unsigned most_threads;  // from __launch_bounds__
  dim3 cluster;           // from __cluster_dims__, or else zeros
  void (*call)(const void* kernel, void** arguments);
};

struct KernelCall {
  const char* name;
  const KernelTraits* traits;
  void (*thread)(const void*);  // runs one thread, given the parameters
  const void* parameters;
  size_t parameter_bytes;
  const char* (*shared_anchor)();  // locates the module's __shared__ variables
};
void run_kernel(const KernelCall& call);
cudaError_t set_shared_limit(const void* kernel, int bytes);
int add_module(const Card* card);  // The card lies in the module.
[[noreturn]] void unsupported(const char* what, const char* hint);
void* dynamic_shared();
void reach_end();  // the thread leaves its kernel by the closing brace, not by `return`

// Returns how many threads voted. A line of 0 may meet any other barrier.
unsigned barrier(bool vote, int line);
void fence(bool whole_device);
void sleep();
void require_aligned(const void* address, size_t alignment);

// Warp operations. Each waits for the lanes in `mask`.
enum class Reduction { kAdd, kMin, kMax, kAnd, kOr, kXor };
void sync_warp(unsigned mask);
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source_lane);
unsigned match(unsigned mask, unsigned long long value);
unsigned ballot(unsigned mask, bool vote);
long long reduce(unsigned mask, long long value, Reduction how);
unsigned active_lanes();

// c += a b for one wmma tile. Each lane holds an equal run of each row-major matrix.
void multiply(int m, int n, int k, const double* a, const double* b, double* c);

// An atomic operation is a load and then a store, with no other thread in between.
enum class Atomic {
  kUpdate,
  kMayPoll,  // a thread that repeats it without effect is waiting for another
  kCompareAndSwap,
};
unsigned long long atomic_load(void* address, size_t bytes, Atomic kind);
void atomic_store(void* address, size_t bytes, Atomic kind, unsigned long long value);

}  // namespace oksim
#pragma GCC visibility pop
