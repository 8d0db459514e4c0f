// A launch from end to end: its configuration, the device's limits, and the error that it leaves.
#pragma once
#include "grid.h"
#include "kernels.h"
#include "operations.h"

namespace oksim {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  uintptr_t site;
  dim3 cluster{0, 0, 0};
  bool allows_large_clusters = false, is_cooperative = false;
};

// A launch with its own copy of the parameters, so that it can run later.
struct Request {
  Configuration configuration;
  KernelCall call;
  uintptr_t code;  // an address in the kernel
  std::string parameters, frames;
};

// A stack, since an argument of a launch may itself launch.
inline std::vector<Configuration>& pending_configurations() {
  static thread_local std::map<const Thread*, std::vector<Configuration>> stacks;
  return stacks[running];
}

void configure(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pending_configurations().push_back({grid, block, shared_bytes, stream, OKSIM_CALLER});
}

void configure_cluster(dim3 blocks) {
  pending_configurations().back().cluster = blocks;
  pending_configurations().back().allows_large_clusters = true;
}

inline size_t resident_blocks(const Configuration& c, const Kernel& kernel) {
  const Card& card = *kernel.module->card;
  return card.processors *
         blocks_per_processor(card, volume(c.block), kernel.static_shared + c.shared_bytes);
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
  const size_t limit = kernel.most_dynamic_shared();
  if (c.shared_bytes > limit)
    return refuse(cudaErrorInvalidValue,
                  format("it asks for %zu bytes of dynamic shared memory, and its limit is %zu",
                         c.shared_bytes, limit),
                  format("cudaFuncSetAttribute with cudaFuncAttributeMaxDynamicSharedMemorySize "
                         "raises the limit, to %d KiB in all on sm_%d; --arch sm_90 has 227",
                         card.most_shared_kib, card.arch)
                      .c_str());
  if (c.is_cooperative && volume(c.grid) > resident_blocks(c, kernel))
    return refuse(cudaErrorCooperativeLaunchTooLarge,
                  format("it is cooperative and has %llu blocks, of which %zu fit the card at once",
                         volume(c.grid), resident_blocks(c, kernel)),
                  "size the grid with cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  if (!volume(c.cluster)) return cudaSuccess;
  if (card.arch < 90)
    return refuse(cudaErrorInvalidClusterSize,
                  format("clusters need sm_90, and this is sm_%d", card.arch), "pass --arch sm_90");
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
  static u32 grid_barrier[2];  // It lies in the runtime's image, which is not checked.
  if (c.is_cooperative) launch.grid_barrier = memset(grid_barrier, 0, sizeof grid_barrier);
  launch.threads = volume(c.block);
  for (u32 id = 0; id < launch.threads; ++id) launch.indices.push_back(unflatten(id, c.block));
  launch.image = {module.start, module.end - module.start};
  launch.runtime_image = {runtime.start, runtime.end - runtime.start};
}

// Tells the checker what else may be running beside the launch.
inline void begin_checking() {
  // Records of unfinished kernels name sites by number, so the numbers stay while there is room.
  if (sites.used.size() > Sites::kSlots / 2) unfinished.kernels.clear();
  unfinished.kernels.empty() ? sites.clear() : sites.forget_regions();
  races.begin_launch();
  unfinished.kernels.push_back({streams.current, races.first_stamp()});
}

// Runs the launch that has been described, on this thread and its helpers.
inline void run_grid(Kernel& kernel, size_t blocks) {
  if (!launch.grid_barrier) blocks = std::min(blocks, Fiber::kMost / launch.threads);
  const size_t resident = std::max<size_t>(blocks / launch.cluster_size(), 1);
  static Worker& first_worker = *new Worker;
  worker = &first_worker;
  launch_failure = cudaSuccess;
  progress.count_launch();
  if (options.check) begin_checking();
  {
    Dealer dealer([&] { Grid(dealer, resident, false).run(); },
                  kernel.checked_words[{volume(builtin::gridDim), launch.threads}]);
    Grid(dealer, resident, true).run();
  }
  if ((sticky_error = launch_failure)) races.discard();
  if (std::exchange(budget.is_stopping, false)) sticky_error = cudaSuccess;

  // Which worker ran a block must not show in what a program prints.
  auto by_block = [](const auto& a, const auto& b) { return a.first < b.first; };
  if (!options.check) std::stable_sort(launch_output.begin(), launch_output.end(), by_block);
  collect_output();
  if (device_output.size() > 1 << 20) flush_output();
}

// The launches that the running kernel has made. They run after it, as CUDA allows.
inline std::vector<Request> children;
inline std::mutex children_mutex;
constexpr int kDeepestLaunch = 1000;

inline void run_request(const Request& request, int depth = 0) {
  if (!budget.admits_launch()) return;
  const Configuration& c = request.configuration;
  Kernel& kernel = *kernel_at(request.code);
  KernelCall call = request.call;
  call.parameters = request.parameters.data();
  report.module = kernel.module;
  streams.current.name = last_kernel = call.name;
  describe_launch(c, kernel, call);
  report.outer_frames = ", " + request.frames;
  if (options.count)
    counters.begin_launch(request.code, request.frames, resident_blocks(c, kernel));
  run_grid(kernel, resident_blocks(c, kernel));
  if (options.count) counters.end_launch();
  report.outer_frames.clear();

  std::vector<Request> own = std::exchange(children, {});
  std::stable_partition(own.begin(), own.end(), [](const Request& child) {
    return child.configuration.stream != cudaStreamTailLaunch;
  });
  for (const Request& child : own) {
    if (!sticky_error && depth == kDeepestLaunch) {
      report.add({"bad-launch", kError, child.configuration.site},
                 format("%s is launched from kernels %d deep", child.call.name, depth),
                 "check that the recursion ends");
      sticky_error = cudaErrorLaunchFailure;
    }
    if (!sticky_error && !validate(child.configuration, *kernel_at(child.code), child.call))
      run_request(child, depth + 1);
  }
}

void run_kernel(const KernelCall& call) {
  std::vector<Configuration>& pending = pending_configurations();
  if (pending.empty()) {
    if (Finding finding{"bad-launch", kError, OKSIM_CALLER}; report.is_new(finding))
      report.add(finding, call.name + std::string(" is a kernel, and was called like a function"),
                 "launch it with <<<grid, block>>>");
    return void(status(cudaErrorMissingConfiguration));
  }
  Request request{pending.back(),
                  call,
                  OKSIM_CALLER,
                  {static_cast<const char*>(call.parameters), call.parameter_bytes},
                  "0"};
  pending.pop_back();
  Configuration& c = request.configuration;
  if (volume(call.traits->cluster)) c.cluster = call.traits->cluster;
  if (in_kernel()) {
    std::lock_guard lock(children_mutex);
    return children.push_back(std::move(request));
  }

  api_call([&] {
    const Kernel& kernel = *kernel_at(request.code);
    report.module = kernel.module;
    if (cudaError_t error = validate(c, kernel, call)) return error;
    request.frames = report.frames(c.site);
    note_launch(call.name, c.grid, c.block, kernel.static_shared + c.shared_bytes);
    // A fault shows only at the next call.
    return submit(c.stream, cudaGraphNodeTypeKernel,
                  [request] { return run_request(request), cudaSuccess; });
  });
}

void not_built_for_device(const void*) {
  fail_unsupported(OKSIM_CALLER, "a kernel that was not compiled for the device",
                   "a kernel must be instantiated whether or not __CUDA_ARCH__ is defined");
}

}  // namespace oksim
