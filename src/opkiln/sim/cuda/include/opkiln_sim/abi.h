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

#pragma GCC visibility push(default)
namespace oksim {

// What stands between <<< and >>>. The next kernel that is called takes it.
void configure(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);

struct KernelCall {
  const char* name;
  unsigned most_threads;        // from __launch_bounds__
  void (*thread)(const void*);  // runs one thread, given the parameters
  const void* parameters;
  size_t parameter_bytes;
  const char* shared_anchor;  // locates the module's __shared__ variables
};
void run_kernel(const KernelCall& call);
cudaError_t set_shared_limit(const void* kernel, int bytes);
int add_module(const void* address_inside);
void* dynamic_shared();
void reach_end();  // the thread leaves its kernel by the closing brace, not by `return`

// Returns how many threads voted.
unsigned barrier(bool vote, int line);
void fence(bool whole_device);
void sleep();
[[noreturn]] void trap();
void require_aligned(const void* address, size_t alignment);

// Warp operations. Each waits for the lanes in `mask`.
enum class Reduction { kAdd, kMin, kMax, kAnd, kOr, kXor };
void sync_warp(unsigned mask);
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source_lane);
unsigned match(unsigned mask, unsigned long long value);
unsigned ballot(unsigned mask, bool vote);
long long reduce(unsigned mask, long long value, Reduction how);
unsigned active_lanes();
// all[lane] = that lane's `mine`, for the whole warp.
void gather(const void* mine, size_t bytes, void* all);

// c += a b for one tile, which the warp holds between its lanes.
enum class Layout {
  kSlices,  // each lane holds an equal run of the row-major matrix
  kMma16,   // as mma.sync holds 16-bit operands
  kMma32,   // as it holds tf32 operands
};
void multiply(Layout layout, int m, int n, int k, const double* a, const double* b, double* c);

// An atomic operation is a load and then a store, with no other thread in between.
enum class Atomic {
  kUpdate,
  kMayPoll,  // a thread that repeats it without effect is waiting for another
  kCompareAndSwap,
};
unsigned long long atomic_load(void* address, size_t bytes, Atomic kind);
void atomic_store(void* address, size_t bytes, Atomic kind, unsigned long long value);

// cp.async: the copy lands only when its group is waited for.
void copy_async(void* to, const void* from, size_t bytes, size_t source_bytes);
void commit_copies();
void wait_copies(unsigned groups_left);

}  // namespace oksim
#pragma GCC visibility pop
