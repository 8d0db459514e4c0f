// A round: one Block task, or the cores of one Union, which take turns from barrier to barrier.
#pragma once
#include "copies.h"

namespace oksim {

inline std::vector<std::unique_ptr<Core>> cores;
inline int cores_in_round;

inline void finish_task() {
  for (Pipe pipe : {kIo, kMove})
    if (auto& copies = running->pipes[pipe].copies; checking && !copies.empty())
      tell({"missing-sync", kWarning, copies.back().site}, [] {
        return "ends without waiting for this asynchronous copy";
      }, "call __sync() before the kernel returns");
  wait_for(7);
  running->done = true;
}

inline void task_entry() {
  launch.call.task(launch.call.parameters);
  finish_task();
  running->switch_to(scheduler);
}

inline void resume(Core& core) {
  using namespace builtin;
  running = &core, running_stack = uintptr_t(core.stack);
  taskId = core.task_id(), taskIdX = core.x, taskIdY = core.y, taskIdZ = core.z;
  coreId = core.core_id, clusterId = core.cluster;
  scheduler.switch_to(core);
  running = nullptr, running_stack = 0;
}

void barrier(const char* name, bool compute_cores, bool memory_cores, bool whole_union) {
  const uintptr_t site = OKSIM_CALLER;
  require_kernel(name, site);
  wait_for(7);
  if (launch.type == cnrtFuncTypeBlock) {
    // Public programs end a pipeline's step with __sync_all_ipu(), whatever their task type.
    if (memory_cores && whole_union)
      tell({"barrier", kError, site}, [&] { return format("calls %s in a Block task", name); },
           "Block tasks cannot wait for each other; launch a Union");
    return;
  }
  u64 members = 0;
  for (int i = 0; i < cores_in_round; ++i)
    if ((cores[i]->is_memory_core() ? memory_cores : compute_cores) &&
        (whole_union || cores[i]->cluster == running->cluster))
      members |= u64(1) << i;
  if (!(members >> running->index & 1)) return;
  running->waits_at = {name, members, site};
  running->switch_to(scheduler);
}

template <class Visit>
void for_each_member(u64 members, Visit visit) {
  for (; members; members &= members - 1) visit(*cores[__builtin_ctzll(members)]);
}

// A member that keeps the others waiting, or null.
inline const Core* absentee(u64 members) {
  const Core* found = nullptr;
  for_each_member(members, [&](const Core& core) {
    if (core.waits_at.members != members) found = &core;
  });
  return found;
}

inline void release(u64 members) {
  std::array<u32, kMostCores> knows{};
  double now = 0;
  for_each_member(members, [&](const Core& core) {
    now = std::max(now, core.now);
    for (int i = 0; i < cores_in_round; ++i) knows[i] = std::max(knows[i], core.knows[i]);
  });
  for_each_member(members, [&](Core& core) {
    core.waits_at = {}, core.now = now + assumed::kBarrierNs, core.knows = knows;
    ++core.knows[core.index];
  });
}

inline void tell_of_deadlock(Core& waiting) {
  const Core& missing = *absentee(waiting.waits_at.members);
  running = &waiting;
  tell({"barrier", kError, waiting.waits_at.site, missing.waits_at.site},
       [&] {
    return format("waits for ever in %s, since %s %s", waiting.waits_at.name,
                  task_name(missing.task_id(), missing.is_memory_core()).c_str(),
                  missing.done ? "has returned" : "waits at {other}");
  },
       missing.done && missing.is_memory_core()
           ? "this barrier counts the memory core too: do not return on __is_mpu(), or use "
             "__sync_all_ipu()"
           : "every core must reach the same barriers, even one that has no work left");
  running = nullptr;
  launch.failed = true;
}

// `first` is the taskId of its first task. Afterwards each core's `now` is when it finished.
inline void run_round(u64 first) {
  using namespace builtin;
  // The memory cores come first, so that what their scalar code stores is overwritten.
  const int memory_cores = clusterDim;
  cores_in_round = memory_cores + launch.type;
  while (int(cores.size()) < cores_in_round) cores.emplace_back(new Core);
  for (int i = 0; i < cores_in_round; ++i) {
    int position = i < memory_cores ? i * kCoresPerCluster : i - memory_cores;
    u64 id = first + position;
    Core& core = *cores[i];
    static_cast<Task&>(core) = {i,
                                position / kCoresPerCluster,
                                i < memory_cores ? kMemoryCoreId : int(id % kCoresPerCluster),
                                int(id % taskDimX),
                                int(id / taskDimX % taskDimY),
                                int(id / taskDimX / taskDimY)};
    core.now = assumed::kTaskNs, core.knows[i] = 1;
    core.start_at(task_entry);
  }
  for (bool moved = true; moved && !launch.failed;) {
    moved = false;
    for (int i = 0; i < cores_in_round && !launch.failed; ++i) {
      Core& core = *cores[i];
      if (core.waits_at.members && !absentee(core.waits_at.members)) release(core.waits_at.members);
      if (!core.done && !core.waits_at.members) resume(core), moved = true;
    }
  }
  for (int i = cores_in_round; i-- && !launch.failed;)
    if (!cores[i]->done) tell_of_deadlock(*cores[i]);
  for (Region* variable : launch.variables) variable->forget();
  for (int cluster = 0; cluster < clusterDim; ++cluster) sram_races[cluster].clear();
  ++launch.round;
}

}  // namespace oksim
