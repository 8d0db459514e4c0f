// The launch that is running, and its cores. One launch runs at a time.
#pragma once
#include <array>
#include <utility>

#include "fiber.h"
#include "memory.h"
#include "model.h"
#include "report.h"

// Kernels see these as constants. The scheduler sets them at every switch.
#pragma GCC visibility push(default)
namespace oksim::builtin {
int taskId, taskIdX, taskIdY, taskIdZ, taskDim, taskDimX, taskDimY, taskDimZ;
int coreId, coreDim = kCoresPerCluster, clusterId, clusterDim;
}  // namespace oksim::builtin
#pragma GCC visibility pop

namespace oksim {

constexpr int kMostCores = kWidestUnion * (kCoresPerCluster + 1);

// The pieces of memory on one side of a copy, or the one run of a vector.
struct Span {
  uintptr_t start;
  size_t size;  // of a piece
  Walk walk = {};
  Region* region = nullptr;  // null for memory that is not checked

  size_t pieces() const { return walk.inner * walk.outer; }
  size_t bytes() const { return size * pieces(); }
  uintptr_t low() const { return start + reach(std::min<long long>); }
  uintptr_t high() const { return start + size + reach(std::max<long long>); }

  // Calls visit(begin, end) for runs that are as long as can be.
  template <class Visit>
  void for_each_run(Visit visit) const {
    Walk w = walk;
    size_t run = size;
    if (w.inner == 1 || w.inner_stride == (long long)run) {
      run *= std::exchange(w.inner, 1);
      if (w.outer_stride == (long long)run) run *= std::exchange(w.outer, 1);
    }
    for (long long j = 0; j < w.outer; ++j)
      for (long long i = 0; i < w.inner; ++i) {
        uintptr_t begin = start + j * w.outer_stride + i * w.inner_stride;
        visit(begin, begin + run);
      }
  }

  bool touches(const Ranges& set) const {
    bool found = false;
    if (set.touches(low(), high()))
      for_each_run([&](uintptr_t begin, uintptr_t end) { found |= set.touches(begin, end); });
    return found;
  }
  void add_to(Ranges& set) const {
    if (!set.covers(low(), high()))
      for_each_run([&](uintptr_t begin, uintptr_t end) { set.add(begin, end); });
  }

 private:
  long long reach(const long long& (*pick)(const long long&, const long long&)) const {
    return pick(0, (walk.inner - 1) * walk.inner_stride) +
           pick(0, (walk.outer - 1) * walk.outer_stride);
  }
};

struct Copy {
  Span to, from;
  uintptr_t site;
};

// What has been issued to a pipe since the core last waited for it.
struct Backlog {
  std::vector<Copy> copies;
  Ranges reads, writes;
  uintptr_t last_site = 0;
  double free_at = 0;  // in nanoseconds from the start of the task
};

struct Barrier {
  const char* name;
  u64 members;  // a bit for each core of the round
  uintptr_t site;
};

struct Task {
  int index, cluster, core_id;  // `index` is within the round
  int x, y, z;
  bool done;
  Barrier waits_at;
  Backlog pipes[kPipes];
  double now;
  std::array<u32, kMostCores> knows;  // up to which of its phases each core is before this one
};

struct Core : Fiber, Task {
  bool is_memory_core() const { return core_id == kMemoryCoreId; }
  int task_id() const { return (z * builtin::taskDimY + y) * builtin::taskDimX + x; }
};

struct Launch {
  KernelCall call{"", 592};
  int type = 1;
  uintptr_t site = 0;
  u32 round = 0;
  std::vector<Region*> variables;  // those that it has declared or touched
  size_t hidden_nram = 0;
  bool failed = false;

  const Device& device() const { return device_for(call.arch); }
};

inline bool checking = true;
inline u64 seed;
inline Launch launch;
inline Core* running;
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

inline std::string task_name(int task, bool memory_core) {
  return format(memory_core ? "the memory core of task %d" : "task %d", task);
}

std::string who() {
  if (!running) return "host code";
  return launch.call.name + (": " + task_name(running->task_id(), running->is_memory_core()));
}

// Report a finding once. `what` makes its message, which starts with who is running.
template <class What>
void tell(const Finding& finding, What what, const char* hint) {
  if (report.is_new(finding)) report.add(finding, who() + " " + what(), hint);
}

// End the launch, as a fault does on a device. Its fibers are never resumed.
[[noreturn]] inline void fail(const Finding& finding, const std::string& what, const char* hint) {
  tell(finding, [&] { return what; }, hint);
  if (!in_kernel()) exit(1);
  launch.failed = true;
  running->switch_to(scheduler);
  abort();
}

}  // namespace oksim
