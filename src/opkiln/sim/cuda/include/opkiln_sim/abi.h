// What compiled CUDA code calls in the simulator's runtime. Both sides include this file.
#pragma once
#include <stddef.h>

#pragma GCC visibility push(default)
#include <crt/host_defines.h>
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "opkiln_sim/sixteen_bits.h"

// Kernels launch kernels in these streams too.
#define cudaStreamTailLaunch cudaStream_t(3)
#define cudaStreamFireAndForget cudaStream_t(4)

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
int add_module(const Card* card, bool has_host_code);  // The card lies in the module.
void not_built_for_device(const void* parameters);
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

// These surround a lane's accesses to a wmma tile in memory, so that the counters see one piece.
void begin_tile(const void* start, size_t pitch, size_t line_bytes, size_t lines, bool writes);
void end_tile();

// An atomic operation is a load and then a store, with no other thread in between.
enum class Atomic {
  kUpdate,
  kMayPoll,  // a thread that repeats it without effect is waiting for another
  kCompareAndSwap,
};
unsigned long long atomic_load(void* address, size_t bytes, Atomic kind);
void atomic_store(void* address, size_t bytes, Atomic kind, unsigned long long value);

// Rows of memory, `pitch` bytes apart.
struct Span {
  size_t start, pitch, width, rows;

  size_t bytes() const { return width && rows ? (rows - 1) * pitch + width : 0; }
  // The first address that is in both, or 0.
  size_t first_shared_with(const Span& other) const {
    if (other.start >= start + bytes() || start >= other.start + other.bytes()) return 0;
    for (size_t i = 0, at = other.start; i < other.rows; ++i, at += other.pitch) {
      const size_t row = at < start + width ? 0 : rows == 1 ? 1 : (at - start - width) / pitch + 1;
      const size_t own = start + row * pitch;
      if (row < rows && own < at + other.width) return own > at ? own : at;
    }
    return 0;
  }
};

// A library's call is an operation of a stream. `run` names each span before it uses it.
cudaError_t library_call(const char* name, cudaStream_t stream, bool waits, void (*run)(void*),
                         void* closure, void (*destroy)(void*));
void library_uses(const Span& span, bool reads, bool writes, const void* caller);
void library_multiplies(double products, int bits);  // for the estimate of its time

}  // namespace oksim
#pragma GCC visibility pop
