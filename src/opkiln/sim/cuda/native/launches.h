// A launch from end to end: its configuration, the device's limits, and the error that it leaves.
#pragma once
#include <mutex>

#include "grid.h"
#include "journal.h"

namespace oksim {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  uintptr_t site;
};

struct Kernel {
  const Module* module = nullptr;
  size_t static_shared = 0;
  long long dynamic_limit = -1;  // as cudaFuncSetAttribute has set it
};

inline std::recursive_mutex device_lock;
inline std::deque<Module> modules;
inline std::map<uintptr_t, Kernel> kernels;                     // by address
inline thread_local std::vector<Configuration> configurations;  // an argument may itself launch
inline thread_local cudaError_t last_error = cudaSuccess;
inline cudaError_t sticky_error = cudaSuccess;  // after a fault, every call fails with it
inline std::string device_output;

// A GPU prints only when the host waits for it.
void flush_output() {
  fwrite(device_output.data(), 1, device_output.size(), stdout);
  fflush(stdout);
  device_output.clear();
}

int add_module(const void* address_inside) {
  std::lock_guard lock(device_lock);
  Module& module = modules.emplace_back(Module::around(address_inside));
  module.read_symbols();
  for (const Symbol& symbol : module.variables)
    memory.add(module.bias + symbol.offset, symbol.size, Space::kVariable,
               "variable " + symbol.name());
  report.module = &module;
  return 0;
}

// The kernel whose code holds `address`.
inline Kernel* kernel_at(uintptr_t address) {
  for (const Module& module : modules) {
    const Symbol* function = module.holds(address) ? module.function_at(address) : nullptr;
    if (!function) continue;
    Kernel& kernel = kernels[module.bias + function->offset];
    if (kernel.module) return &kernel;
    kernel.module = &module;
    // The mangled name of a local variable holds that of its function.
    const std::string& name = function->mangled;
    std::string scope =
        name.rfind("_Z", 0) ? format("Z%zu%sE", name.size(), name.c_str()) : name.substr(1) + "E";
    for (const Symbol& symbol : module.thread_locals)
      if (!symbol.is_guard() && symbol.mangled.find(scope) != std::string::npos)
        kernel.static_shared += symbol.size;
    return &kernel;
  }
  return nullptr;
}

inline int blocks_per_processor(u32 threads, size_t shared_bytes) {
  int by_threads = kThreadsPerProcessor / ((threads + 31) / 32 * 32);
  int by_shared = kSharedPerProcessor / (shared_bytes + 1024);  // each block sets 1 KiB aside
  return std::min({kBlocksPerProcessor, by_threads, by_shared});
}

void* dynamic_shared() {
  static char* const buffer = must_have(reserve(kMostShared + 2 * Memory::kGap)) + Memory::kGap;
  return buffer;
}

void configure(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t) {
  if (in_kernel())
    fail({"bad-launch", kError, OKSIM_CALLER},
         "launches a kernel, and the simulator does not model dynamic parallelism",
         "launch it from the host", cudaErrorNotSupported);
  configurations.push_back({grid, block, shared_bytes, OKSIM_CALLER});
}

inline bool fits(dim3 size, dim3 most) {
  return size.x - 1 < most.x && size.y - 1 < most.y && size.z - 1 < most.z;
}

inline cudaError_t validate(const Configuration& c, const Kernel& kernel, const KernelCall& call) {
  auto refuse = [&](cudaError_t error, const std::string& why, const char* hint) {
    Finding finding{"bad-launch", kError, c.site};
    finding.is_empty_launch = !c.grid.x || !c.grid.y || !c.grid.z;
    if (report.is_new(finding))
      report.add(finding, call.name + (" was not launched: " + why), hint);
    return error;
  };
  u64 threads = u64(c.block.x) * c.block.y * c.block.z;
  if (!fits(c.grid, kLargestGrid))
    return refuse(
        cudaErrorInvalidConfiguration,
        "the grid is " + spelled(c.grid) + ", and must be from (1,1,1) to " + spelled(kLargestGrid),
        "round the number of blocks up, skip an empty launch, and put the longest dimension in x");
  if (!fits(c.block, kLargestBlock) || threads > kMostThreads)
    return refuse(
        cudaErrorInvalidConfiguration,
        "the block is " + spelled(c.block) +
            ", and must hold 1 to 1024 threads, at most 64 along z",
        "use a smaller block and a larger grid; the grid comes first in <<<grid, block>>>");
  if (threads > call.most_threads)
    return refuse(cudaErrorInvalidValue,
                  format("the block has %llu threads, and __launch_bounds__ allows %u", threads,
                         call.most_threads),
                  "make the two agree");
  if (kernel.static_shared > kDefaultShared)
    return refuse(cudaErrorInvalidValue,
                  format("it declares %zu bytes of shared memory, and the limit is %zu",
                         kernel.static_shared, kDefaultShared),
                  "nvcc refuses this too; more is available only as dynamic shared memory");
  size_t limit =
      kernel.dynamic_limit < 0 ? kDefaultShared - kernel.static_shared : kernel.dynamic_limit;
  if (c.shared_bytes > limit)
    return refuse(cudaErrorInvalidValue,
                  format("it asks for %zu bytes of dynamic shared memory, and its limit is %zu",
                         c.shared_bytes, limit),
                  "cudaFuncSetAttribute with cudaFuncAttributeMaxDynamicSharedMemorySize raises "
                  "the limit, to 163 KiB in all");
  return cudaSuccess;
}

inline void describe_memory(const Module& module, size_t dynamic_bytes) {
  static const Module runtime = Module::around(&launch);
  launch.image = {module.start, module.end - module.start};
  launch.runtime_image = {runtime.start, runtime.end - runtime.start};

  // __shared__ means thread_local, and those of a module lie at fixed distances from each other.
  auto is_anchor = [](const Symbol& symbol) { return symbol.mangled == "oksim_shared_anchor"; };
  uintptr_t base = uintptr_t(launch.call.shared_anchor);
  for (const Symbol& symbol : module.thread_locals) base -= is_anchor(symbol) ? symbol.offset : 0;
  for (const Symbol& symbol : module.thread_locals)
    if (!is_anchor(symbol))
      launch.shared.push_back({base + symbol.offset, symbol.size,
                               symbol.is_guard() ? Space::kUnchecked : Space::kShared,
                               options.check ? "shared variable " + symbol.name() : ""});
  launch.shared.push_back(
      {uintptr_t(dynamic_shared()), dynamic_bytes, Space::kShared, "dynamic shared memory"});
  // The checker sees which are used. Without it, any may be.
  for (u32 variable = 0; !options.check && variable < launch.shared.size(); ++variable)
    launch.shared_used.push_back(variable);
}

void run_kernel(const KernelCall& call) {
  if (configurations.empty()) {
    report.add({"bad-launch", kError},
               call.name + std::string(" is a kernel, and was called like a function"),
               "launch it with <<<grid, block>>>");
    exit(1);
  }
  Configuration configuration = configurations.back();
  configurations.pop_back();
  std::lock_guard lock(device_lock);
  const Kernel& kernel = *kernel_at(OKSIM_CALLER);
  report.module = kernel.module;
  if (cudaError_t error = sticky_error ? sticky_error : validate(configuration, kernel, call))
    return void(last_error = error);

  note_launch(call.name, configuration.grid, configuration.block,
              kernel.static_shared + configuration.shared_bytes);
  builtin::gridDim = configuration.grid;
  builtin::blockDim = configuration.block;
  launch = {call, configuration.block.x * configuration.block.y * configuration.block.z};
  for (u32 id = 0; id < launch.threads; ++id)
    launch.indices.push_back(unflatten(id, configuration.block));
  describe_memory(*kernel.module, configuration.shared_bytes);
  sites.clear();
  races.begin_launch();

  size_t resident =
      kProcessors *
      blocks_per_processor(launch.threads, kernel.static_shared + configuration.shared_bytes);
  Grid(std::min(resident, Fiber::kMost / launch.threads)).run();

  if ((sticky_error = launch.failure)) {
    races.discard();
    idle_fibers.clear();
    all_fibers.clear();
  }
}

}  // namespace oksim
