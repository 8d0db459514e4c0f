// The simulated device, and the launch that is running on it. One launch runs at a time.
#pragma once
#include "opkiln_sim/abi.h"
#include "fiber.h"
#include "memory.h"
#include "report.h"

// Kernels see these as constants. The scheduler sets them at every switch.
#pragma GCC visibility push(default)
namespace oksim::builtin {
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
}  // namespace oksim::builtin
#pragma GCC visibility pop

namespace oksim {

// An A100.
constexpr int kProcessors = 108, kThreadsPerProcessor = 2048, kBlocksPerProcessor = 32;
constexpr u32 kMostThreads = 1024, kWholeWarp = ~0u;
constexpr size_t kDefaultShared = 48 << 10, kMostShared = 163 << 10,
                 kSharedPerProcessor = 164 << 10;
constexpr dim3 kLargestBlock(1024, 1024, 64), kLargestGrid(0x7fffffff, 65535, 65535);

struct Options {
  bool check = false, count = false;
  u64 seed = 0;
};

struct Thread;
struct Warp;
using Combine = void (*)(Warp&, u32 lanes);

struct AsyncCopy {
  void* to;
  const void* from;
  size_t bytes, source_bytes;
  u32 group;
  uintptr_t site;
};

// A fiber, and the CUDA thread that it is running now.
struct Thread : Fiber {
  u32 id;  // within the block
  uint3 index;

  // The barrier or warp operation that it waits at.
  uintptr_t site;
  u32 mask;
  Combine combine;
  void* operand;

  // These start at zero for each CUDA thread.
  struct History {
    u32 acquired, polls, copy_groups;
    bool wrote, reached_end;  // `wrote`: since its last barrier
    uintptr_t polled;
  } history;
  std::vector<AsyncCopy> copies;

  u32 lane() const { return id % 32; }
};

struct Warp {
  u32 live, arrived, asking;  // lanes: not returned; in a warp operation; in __activemask
  Thread* lanes[32];          // valid for the lanes that wait
  u32 synced;                 // the stamp of the last operation of the whole warp
  std::vector<u32> pairs;     // [32 * a + b]: the stamp up to which lane a is after lane b
};

// A block's own copy of one shared variable. The contents are kept here while another block runs.
struct SharedCopy {
  std::vector<char> contents;
  Shadow shadow;
};

struct Block {
  u32 id;
  uint3 index;
  u32 started, live;
  Warp warps[kMostThreads / 32];
  // A turn runs each thread once. `ready` is a stack; `later` waits for the next turn.
  std::vector<Thread*> ready, later, at_barrier;
  u32 votes, last_votes;
  int barrier_line;
  bool spins;
  struct {
    int thread;
    bool wrote;
  } skipper;  // a thread that has run off the end, or -1
  std::vector<SharedCopy> shared;

  // See races.h.
  u32 stamp, barrier_stamp, acquired, acquired_by_any;
  bool stamp_used, has_news;
  std::vector<u32> unfenced, unsignalled;
};

struct Launch {
  KernelCall call{};
  u32 threads = 0;
  std::vector<uint3> indices;    // of each thread of a block
  std::vector<Region> shared;    // every shared variable of the module, then the dynamic memory
  std::vector<u32> shared_used;  // those that a change of block has to swap
  Region image, runtime_image;   // constants and tables
  cudaError_t failure = cudaSuccess;
  u64 idle_polls = 0;  // since anything else happened
};

inline Options options;
inline Launch launch;
inline Block* block;
inline Thread* running;
inline uintptr_t running_stack;  // 0 outside a kernel
inline Context scheduler;

inline bool on_running_stack(uintptr_t address) {
  return address - running_stack < Fiber::kStackBytes;
}

// Going by the stack keeps other host threads out, which may run while a kernel does.
OKSIM_INLINE bool in_kernel() {
  char here;
  return on_running_stack(uintptr_t(&here));
}

inline Warp& my_warp() { return block->warps[running->id / 32]; }

template <class Visit>
void for_each_lane(u32 lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(u32(__builtin_ctz(lanes)));
}

inline uint3 unflatten(u64 id, dim3 size) {
  return {u32(id % size.x), u32(id / size.x % size.y), u32(id / size.x / size.y)};
}

inline std::string spelled(uint3 v) { return format("(%u,%u,%u)", v.x, v.y, v.z); }

inline std::string thread_name(u32 thread, u32 block_id) {
  return "thread " + spelled(launch.indices[thread]) + " of block " +
         spelled(unflatten(block_id, builtin::gridDim));
}

std::string who() {
  return running ? launch.call.name + (": " + thread_name(running->id, block->id)) : "host code";
}

// End the launch, as a fault does on a GPU. Its fibers are never resumed.
[[noreturn]] inline void abandon(cudaError_t error) {
  launch.failure = error;
  running->switch_to(scheduler);
  abort();
}

[[noreturn]] inline void fail(const Finding& finding, const std::string& what, const char* hint,
                              cudaError_t error) {
  report.add(finding, who() + " " + what, hint);
  abandon(error);
}

}  // namespace oksim
