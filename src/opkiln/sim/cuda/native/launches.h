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
  dim3 cluster{0, 0, 0};
  bool allows_large_clusters = false;
};

struct LoadedModule : Module {
  const Card* card;
};

struct Kernel {
  const LoadedModule* module = nullptr;
  size_t static_shared = 0;
  long long dynamic_limit = -1;  // as cudaFuncSetAttribute has set it
  bool allows_large_clusters = false;
  // How many words its launches of each shape have had checked.
  std::map<std::pair<u64, u32>, u64> checked_words;
};

inline std::recursive_mutex device_lock;
inline std::deque<LoadedModule> modules;
inline std::map<uintptr_t, Kernel> kernels;                     // by address
inline thread_local std::vector<Configuration> configurations;  // an argument may itself launch
inline thread_local cudaError_t last_error = cudaSuccess;
inline cudaError_t sticky_error = cudaSuccess;  // after a fault, every call fails with it
inline std::string device_output;
inline std::vector<std::pair<u32, std::string>> launch_output;  // by block

inline void collect_output() {
  for (const auto& [block_id, text] : std::exchange(launch_output, {})) device_output += text;
}

// A GPU prints only when the host waits for it.
void flush_output() {
  collect_output();
  fwrite(device_output.data(), 1, device_output.size(), stdout);
  fflush(stdout);
  device_output.clear();
}

int add_module(const Card* card) {
  std::lock_guard lock(device_lock);
  Module& module = modules.emplace_back(LoadedModule{Module::around(card), card});
  module.read_symbols();
  for (const Symbol& symbol : module.variables)
    memory.add(module.bias + symbol.offset, symbol.size, Space::kVariable,
               "variable " + symbol.name());
  report.module = &module;
  return 0;
}

// The kernel whose code holds `address`.
inline Kernel* kernel_at(uintptr_t address) {
  for (const LoadedModule& module : modules) {
    const Symbol* function = module.holds(address) ? module.function_at(address) : nullptr;
    if (!function) continue;
    Kernel& kernel = kernels[module.bias + function->offset];
    if (kernel.module) return &kernel;
    kernel.module = &module;
    // The mangled name of a local variable holds that of its function.
    const std::string name = function->stem();
    std::string scope =
        name.rfind("_Z", 0) ? format("Z%zu%sE", name.size(), name.c_str()) : name.substr(1) + "E";
    for (const Symbol& symbol : module.thread_locals)
      if (!symbol.is_guard() && symbol.mangled.find(scope) != std::string::npos)
        kernel.static_shared += symbol.size;
    return &kernel;
  }
  return nullptr;
}

inline int blocks_per_processor(const Card& card, u32 threads, size_t shared_bytes) {
  int by_threads = card.threads_per_processor / ((threads + 31) / 32 * 32);
  size_t taken = shared_bytes + (card.arch >= 80 ? kReservedShared : 0);
  int by_shared = card.shared_kib_per_processor * 1024 / std::max<size_t>(taken, 1);
  return std::min({card.blocks_per_processor, by_threads, by_shared});
}

void configure(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t) {
  if (in_kernel())
    fail({"bad-launch", kError, OKSIM_CALLER},
         "launches a kernel, and the simulator does not model dynamic parallelism",
         "launch it from the host", cudaErrorNotSupported);
  configurations.push_back({grid, block, shared_bytes, OKSIM_CALLER});
}

void configure_cluster(dim3 blocks) {
  configurations.back().cluster = blocks;
  configurations.back().allows_large_clusters = true;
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
  const Card& card = *kernel.module->card;
  const u64 threads = volume(c.block);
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
  if (threads > call.traits->most_threads)
    return refuse(cudaErrorInvalidValue,
                  format("the block has %llu threads, and __launch_bounds__ allows %u", threads,
                         call.traits->most_threads),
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
                  format("cudaFuncSetAttribute with cudaFuncAttributeMaxDynamicSharedMemorySize "
                         "raises the limit, to %d KiB in all on sm_%d; --arch sm_90 has 227",
                         card.most_shared_kib, card.arch)
                      .c_str());
  if (!volume(c.cluster)) return cudaSuccess;
  if (card.arch < 90)
    return refuse(cudaErrorInvalidClusterSize, format("clusters need sm_90, and this is sm_%d", card.arch),
                  "pass --arch sm_90");
  if (c.grid.x % c.cluster.x || c.grid.y % c.cluster.y || c.grid.z % c.cluster.z ||
      volume(c.cluster) > (kernel.allows_large_clusters || c.allows_large_clusters ? 16 : 8))
    return refuse(cudaErrorInvalidClusterSize,
                  "the cluster is " + spelled(c.cluster) + " and the grid " + spelled(c.grid),
                  "a cluster must divide the grid, and have at most 8 blocks, or 16 with "
                  "cudaFuncAttributeNonPortableClusterSizeAllowed");
  return cudaSuccess;
}

inline void describe_launch(const Configuration& c, const Kernel& kernel, const KernelCall& call) {
  static const Module runtime = Module::around(&launch);
  const LoadedModule& module = *kernel.module;
  builtin::gridDim = c.grid;
  builtin::blockDim = c.block;
  launch = {call, &module, module.card};
  if ((launch.has_clusters = volume(c.cluster))) launch.cluster = c.cluster;
  launch.static_shared = kernel.static_shared;
  launch.dynamic_shared = c.shared_bytes;
  launch.threads = volume(c.block);
  for (u32 id = 0; id < launch.threads; ++id) launch.indices.push_back(unflatten(id, c.block));
  launch.image = {module.start, module.end - module.start};
  launch.runtime_image = {runtime.start, runtime.end - runtime.start};
}

// Runs the launch that has been described, on this thread and its helpers.
inline void run_grid(Kernel& kernel) {
  const Card& card = *launch.card;
  size_t blocks = card.processors * blocks_per_processor(card, launch.threads,
                                                         launch.static_shared + launch.dynamic_shared);
  if (!launch.grid_barrier) blocks = std::min(blocks, Fiber::kMost / launch.threads);
  const size_t resident = std::max<size_t>(blocks / launch.cluster_size(), 1);

  static Worker& first_worker = *new Worker;
  worker = &first_worker;
  launch_failure = cudaSuccess;
  progress.count_launch();
  sites.clear();
  races.begin_launch();
  {
    Dealer dealer([&] { Grid(dealer, resident, false).run(); },
                  kernel.checked_words[{volume(builtin::gridDim), launch.threads}]);
    Grid(dealer, resident, true).run();
  }
  if ((sticky_error = launch_failure)) races.discard();

  // Which worker ran a block must not show in what a program prints.
  auto by_block = [](const auto& a, const auto& b) { return a.first < b.first; };
  if (!options.check) std::stable_sort(launch_output.begin(), launch_output.end(), by_block);
  collect_output();
  if (device_output.size() > 1 << 20) flush_output();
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
  if (volume(call.traits->cluster)) configuration.cluster = call.traits->cluster;
  Kernel& kernel = *kernel_at(OKSIM_CALLER);
  report.module = kernel.module;
  if (cudaError_t error = sticky_error ? sticky_error : validate(configuration, kernel, call))
    return void(last_error = error);

  note_launch(call.name, configuration.grid, configuration.block,
              kernel.static_shared + configuration.shared_bytes);
  describe_launch(configuration, kernel, call);
  run_grid(kernel);
}

}  // namespace oksim
