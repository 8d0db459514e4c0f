// A launch from end to end: its configuration, its use of the chip, its time, and its error.
#pragma once
#include <mutex>
#include <numeric>

#include "tasks.h"

namespace oksim {

struct Configuration {
  cnrtDim3_t dim;
  int type;
  uintptr_t site;
};

inline std::recursive_mutex device_lock;
inline thread_local std::vector<Configuration> configurations;  // an argument may itself launch
inline thread_local cnrtRet_t last_error, queue_error;
inline cnrtRet_t sticky_error;  // after a fault, every call fails with it
inline double kernel_clock_ns, host_copy_ns;

void flush_output() { fflush(stdout); }

int add_module(const void* address_inside, bool has_native_host) {
  std::lock_guard lock(device_lock);
  if (!report.module || !report.module->holds(uintptr_t(address_inside)))
    report.module = &modules.emplace_back(Module::around(address_inside));
  // A library may be loaded into a process that has other uses for the simulator.
  if (has_native_host && report.module->path == "/proc/self/exe") host_guard.start();
  return 0;
}

RunTask& task_named(const char* unit, const char* kernel) {
  static std::map<std::string, RunTask> tasks;
  std::lock_guard lock(device_lock);
  return tasks[unit + std::string(kernel)];
}

void* declare(Declaration d, size_t bytes, const void* initial) {
  static std::map<std::tuple<const char*, int, size_t>, Region*> known;
  std::lock_guard lock(device_lock);
  const Space space = d.space;
  // Arrays with no size are all the same memory, which is the whole of their space.
  Region*& region = bytes ? known[{d.name, d.id, bytes}] : known[{nullptr, space, 0}];
  if (!region) {
    const size_t whole = device_for(d.arch).capacity(space);
    region = &memory.add_variable(space, d.name, bytes, bytes && space != kWram ? bytes : whole);
    region->declared_at = OKSIM_CALLER, region->banks = space == kWram ? d.banks : 0;
  }
  if (!in_kernel()) {
    auto* first = static_cast<const char*>(initial);
    if (initial) region->initial.assign(first, first + region->size);
  } else if (space != kSram || launch.type != cnrtFuncTypeBlock) {
    enter(*region, OKSIM_CALLER);
    if (initial) region->put(initial);
  }
  return region->at(region->start);
}

void set_configuration(cnrtDim3_t dim, int type) {
  configurations.push_back({dim, type, OKSIM_CALLER});
}

inline bool is_valid(const Configuration& c, const char* name) {
  auto refuse = [&](const std::string& why, const char* hint) {
    Finding finding{"bad-launch", kError, c.site};
    finding.is_empty_launch = !c.dim.x || !c.dim.y || !c.dim.z;
    if (report.is_new(finding))
      report.add(finding,
                 format("%s was not launched (error %d): ", name, cnrtErrorArgsInvalid) + why,
                 hint);
    return false;
  };
  auto [x, y, z] = c.dim;
  if (std::max({x - 1, y - 1, z - 1}) >= kLargestDim)
    return refuse(
        format("dim is {%u, %u, %u}, and each must be from 1 to %u", x, y, z, kLargestDim),
        "launch about as many tasks as there are cores, and let each loop over its tiles");
  if (c.type == cnrtFuncTypeBlock) return true;
  if (c.type < kCoresPerCluster || c.type > kWidestUnion * kCoresPerCluster ||
      c.type & (c.type - 1))
    return refuse(
        format("the task type is %d, and this device has Block (1) and Union1, 2, 4 and 8 "
               "(4 to 32)",
               c.type),
        "");
  if (x % c.type)
    return refuse(format("dim.x is %u, and Union%d needs a multiple of %d", x,
                         c.type / kCoresPerCluster, c.type),
                  "UnionN runs its tasks 4 N at a time; round dim.x up, or use a narrower type");
  return true;
}

// The bytes of one space that the launch's variables take. cncc would find an overflow when it
// compiles, so the run itself goes on.
inline size_t check_capacity(Space space) {
  std::vector<Region*> used;
  size_t total = space == kNram ? launch.hidden_nram : 0,
         capacity = launch.device().capacity(space);
  for (Region* variable : launch.variables)
    if (variable->space == space)
      used.push_back(variable), total += (variable->declared_size + 63) / 64 * 64;
  if (total <= capacity - (space == kNram ? kLeftToCompiler : 0)) return total;
  std::stable_sort(used.begin(), used.end(),
                   [](Region* a, Region* b) { return a->declared_size > b->declared_size; });
  Finding finding{"nram-overflow", total > capacity ? kError : kWarning, used[0]->declared_at};
  std::string message = format("%s uses %zu bytes of %s, and mtp_%d has %zu", launch.call.name,
                               total, kSpaceNames[space], launch.call.arch, capacity);
  if (total <= capacity) message += format(", of which cncc may need %zu itself", kLeftToCompiler);
  for (size_t i = 0; i < std::min<size_t>(used.size(), 4); ++i)
    message += format("%s %s (%zu)", i ? "," : "; the largest are", used[i]->name.c_str(),
                      used[i]->declared_size);
  if (report.is_new(finding))
    report.add(finding, message, "use a smaller tile, or let two steps share a buffer");
  return total;
}

// Runs every round. Each goes to the place on the device that is free first.
inline void run_rounds(u64 tasks) {
  const Device& device = launch.device();
  const u64 rounds = tasks / launch.type;
  std::vector<double> durations;
  double busy = 0;
  for (u64 round = 0; round < rounds && !launch.failed; ++round) {
    // With a seed they run from the other end, since nothing promises an order.
    run_round((seed % 2 ? rounds - 1 - round : round) * launch.type);
    double longest = 0;
    for (int i = 0; i < cores_in_round; ++i) {
      longest = std::max(longest, cores[i]->now);
      if (!cores[i]->is_memory_core()) busy += cores[i]->now;
    }
    durations.push_back(longest);
  }
  if (seed % 2) std::reverse(durations.begin(), durations.end());
  std::vector<double> free_at(device.cores() / launch.type);
  for (double duration : durations) *std::min_element(free_at.begin(), free_at.end()) += duration;
  double slowest = *std::max_element(free_at.begin(), free_at.end());
  double ns = assumed::kLaunchNs + std::max(slowest, counts.gdram / device.dram_bytes_per_ns);
  kernel_clock_ns += ns;
  check_capacity(kWram), check_capacity(kSram);
  counts.add_launch(tasks, check_capacity(kNram), ns, busy, slowest * device.cores());
}

void run_kernel(const KernelCall& call) {
  if (configurations.empty() || in_kernel())
    fail({"bad-launch", kError}, format("calls the kernel %s like a function", call.name),
         "launch it from the host with <<<dim, type, queue>>>");
  const Configuration c = configurations.back();
  configurations.pop_back();
  std::lock_guard lock(device_lock);
  for (const Module& module : modules)
    if (module.holds(OKSIM_CALLER)) report.module = &module;
  if (sticky_error) return void(last_error = sticky_error);
  if (!is_valid(c, call.name)) return void(last_error = queue_error = cnrtErrorArgsInvalid);

  using namespace builtin;
  launch = {call, c.type, c.site};
  taskDimX = c.dim.x, taskDimY = c.dim.y, taskDimZ = c.dim.z, taskDim = c.dim.x * c.dim.y * c.dim.z;
  clusterDim = c.type / kCoresPerCluster;
  run_rounds(u64(c.dim.x) * c.dim.y * c.dim.z);
  gdram_races.clear(), host_guard.close();
  if (launch.failed) last_error = sticky_error = cnrtErrorCndrvFuncCall;
}

}  // namespace oksim
