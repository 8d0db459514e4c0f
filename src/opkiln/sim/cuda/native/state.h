// The launch that is running. One launch runs at a time, on one or several threads of the host.
#pragma once
#include <atomic>
#include <mutex>
#include <utility>

#include "clocks.h"
#include "fiber.h"
#include "memory.h"
#include "opkiln_sim/abi.h"
#include "report.h"

// Kernels see these as constants. The scheduler sets them at every switch.
#pragma GCC visibility push(default)
namespace oksim::builtin {
OKSIM_PER_WORKER uint3 threadIdx asm("oksim_thread_index"), blockIdx asm("oksim_block_index");
dim3 blockDim asm("oksim_block_size"), gridDim asm("oksim_grid_size");
}  // namespace oksim::builtin
#pragma GCC visibility pop

namespace oksim {

// These limits are the same on every card.
constexpr u32 kMostThreads = 1024, kWholeWarp = ~0u, kNamedBarriers = 16;
constexpr size_t kDefaultShared = 48 << 10, kReservedShared = 1024;
constexpr dim3 kLargestBlock(1024, 1024, 64), kLargestGrid(0x7fffffff, 65535, 65535);

enum Counting : int {
  kNone,
  kEveryBlock,
  kCheckedBlocks,  // A long launch is still checked only in part.
  kForEvents,      // a few blocks of each launch, with no report
  kSurvey          // Only the first blocks run at all, and nothing is checked for races.
};

struct Options {
  bool check = false;
  Counting count = kNone;
  u64 seed = 0;
  bool samples = false;  // A long launch is checked only in part.
  bool finds_leaks = false;
};

struct Thread;
struct Warp;
struct Cluster;
using Combine = void (*)(Warp&, u32 lanes);

// A cp.async that has not been waited for.
struct AsyncCopy {
  void* to;
  const void* from;
  size_t bytes, source_bytes;
  u32 group;
  uintptr_t site;
};

// Memory that a wgmma or a bulk store uses until its group has been waited for.
struct AsyncUse {
  uintptr_t address;
  u32 bytes, group, issued;  // `issued` is a stamp
  uintptr_t site;
};

// A fiber, and the CUDA thread that it is running now.
struct Thread : Fiber {
  using Fiber::Fiber;
  u32 id;  // within the block
  uint3 index;

  // The barrier or warp operation that it waits at.
  uintptr_t site;
  u32 mask;
  Combine combine;
  void* operand;

  // These start at zero for each CUDA thread.
  struct History {
    u32 acquired, polls;
    u32 copy_groups, bulk_groups, wgmma_groups;  // how many it has committed
    u32 cluster_arrivals;
    bool wrote, reached_end;  // `wrote`: since its last barrier
    bool carry, was_woken;
    bool is_in_tile;     // Its accesses are those of a wmma tile that has been counted as a whole.
    bool has_leftovers;  // in the containers below
    uintptr_t polled;
  } history;
  std::vector<AsyncCopy> copies;
  std::vector<AsyncUse> bulk_reads, wgmma_reads, accumulators;
  std::map<std::string, u64> registers;  // those that outlive an asm statement
  Knowledge known;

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
  Region remote;  // `contents`, as the other blocks of the cluster reach it
};

struct NamedBarrier {
  u32 arrived, votes, last_votes;
  Gathering gathering;
};

// What the checker keeps of an mbarrier. Its counts lie in its own eight bytes.
struct MbarrierOrder {
  u32 number;
  Gathering gathering;
  Knowledge completed;
};

struct Block {
  u32 id, rank;  // within the grid, and within its cluster
  uint3 index;
  Cluster* cluster;
  u32 started, live;
  Warp warps[kMostThreads / 32];
  // A turn runs each thread once. `ready` is a stack; `later` waits for the next turn.
  std::vector<Thread*> ready, later, at_barrier;
  u32 votes, last_votes;
  int barrier_line;
  bool spins;
  bool is_counted;
  u32 misses;  // in its L1, if it is counted
  struct {
    int thread;
    bool wrote;
  } skipper;  // a thread that has run off the end, or -1
  std::vector<SharedCopy> shared;
  std::map<u32, NamedBarrier> named_barriers;
  std::map<u64, MbarrierOrder> mbarriers;

  // See races.h.
  u32 stamp, barrier_stamp, horizon, proxy_fenced, acquired, acquired_by_any;
  bool stamp_used, has_news, keeps_horizon;
  std::vector<u32> unfenced, unsignalled;
  Knowledge known;
};

// A thread that sleeps until a named barrier, an mbarrier or the cluster's barrier opens.
struct Sleeper {
  Thread* thread;
  Block* block;
  u64 barrier;
  std::string (*describe)(const Sleeper&);  // says what it lacks, if that never comes
  bool may_give_up;
};

// Blocks that start and end together. Without clusters, each block is one by itself.
struct Cluster {
  explicit Cluster(size_t size) : blocks(size) {}
  std::vector<Block> blocks;
  u32 live;  // threads
  bool is_checked, has_clocks;
  std::vector<Sleeper> sleepers;
  u32 turns, fruitless_wakings;
  struct {
    u32 arrived, phase;
    Gathering gathering;
    Knowledge completed;
  } barrier;
};

struct LoadedModule : Module {
  const Card* card;
  std::vector<Symbol> host_variables;
};

struct Launch {
  KernelCall call{};
  const LoadedModule* module = nullptr;
  const Card* card = nullptr;
  dim3 cluster;  // (1,1,1) if the launch has none
  bool has_clusters = false;
  size_t static_shared = 0, dynamic_shared = 0;
  void* grid_barrier = nullptr;  // Only a cooperative launch has one.
  u32 threads = 0;               // of a block
  std::vector<uint3> indices;    // of each of those
  Region image, runtime_image;   // constants and tables

  u32 cluster_size() const { return cluster.x * cluster.y * cluster.z; }
};

// A thread of the host that runs blocks.
struct Worker {
  Context scheduler;
  std::vector<std::unique_ptr<Thread>> fibers;
  std::vector<Thread*> idle_fibers;
  pthread_t owner{};

  // See shared_memory.h.
  std::vector<Region> shared;    // every shared variable of the module, then the dynamic memory
  std::vector<u32> shared_used;  // those that a change of block has to swap
  std::vector<u32> window;       // where each lies among the 32-bit addresses
  u32 window_end;
  char* buffer = nullptr;

  u64 idle_polls;  // since anything else happened
};

inline Options options;
inline bool is_in_session;  // Simulated code is running, and not the Python around it.
inline std::recursive_mutex device_lock;

// Outside a session, a framework may listen (see framework.h). It is given the name of a kernel
// that has run, if any, a module's path and the report. It returns the text of an error, or null.
using Listener = const char* (*)(const char* kernel, const char* module, const char* report);
inline Listener listener;

// The listener takes Python's lock, whose holder may be waiting for the device's lock. So the
// device's, which `held` may hold, is released first.
inline const char* tell_listener(const char* kernel,
                                 std::unique_lock<std::recursive_mutex> held = {}) {
  if (!listener || is_in_session || (!*kernel && report.lines.empty())) return nullptr;
  const std::string module = report.module ? report.module->path : "", text = report.take();
  if (held) held.unlock();
  return listener(kernel, module.c_str(), text.c_str());
}

inline Launch launch;
inline std::atomic<cudaError_t> launch_failure;
inline std::atomic<bool> is_parallel;  // Several workers are running the launch.

inline OKSIM_PER_WORKER Worker* worker;
inline OKSIM_PER_WORKER Block* block;
inline OKSIM_PER_WORKER Thread* running;
inline OKSIM_PER_WORKER uintptr_t running_stack;  // 0 outside a kernel
// Whether the running block is checked. Only the first worker runs such blocks.
inline OKSIM_PER_WORKER bool checking;

inline bool on_running_stack(uintptr_t address) {
  return address - running_stack < Fiber::kStackBytes;
}

OKSIM_INLINE bool in_kernel() { return running; }

inline Warp& my_warp() { return block->warps[running->id / 32]; }

template <class Visit>
void for_each_lane(u32 lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(u32(__builtin_ctz(lanes)));
}

inline u64 volume(dim3 size) { return u64(size.x) * size.y * size.z; }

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

// End the launch, as a fault does on a GPU. Only its first fault is told.
inline void fail_launch(const Finding& finding, const std::string& message, const char* hint,
                        cudaError_t error) {
  cudaError_t none = cudaSuccess;
  if (launch_failure.compare_exchange_strong(none, error)) report.add(finding, message, hint);
}

// The running thread fails. Its fiber is never resumed.
[[noreturn]] inline void fail(const Finding& finding, const std::string& what, const char* hint,
                              cudaError_t error) {
  fail_launch(finding, who() + " " + what, hint, error);
  running->switch_to(worker->scheduler);
  abort();
}

// An instruction has operands that the hardware would not take.
[[noreturn]] OKSIM_COLD inline void fail_illegal(uintptr_t site, const std::string& what,
                                                 const char* hint = "") {
  fail({"crash", kError, site}, what, hint, cudaErrorIllegalInstruction);
}

[[noreturn]] OKSIM_COLD inline void fail_unsupported(uintptr_t site, const std::string& what,
                                                     const char* hint = "") {
  Finding finding{"unsupported", kError, site};
  if (running) fail(finding, "reaches " + what, hint, cudaErrorNotSupported);
  report.add(finding, "host code reaches " + what, hint);
  if (const char* error = tell_listener("")) throw std::runtime_error(error);
  exit(1);
}

void unsupported(const char* what, const char* hint) { fail_unsupported(OKSIM_CALLER, what, hint); }

inline void require_kernel(uintptr_t site) {
  if (running) return;
  report.add({"crash", kError, site}, "host code calls a function that only a kernel may call", "");
  exit(1);
}

}  // namespace oksim
