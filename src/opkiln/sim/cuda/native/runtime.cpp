// The CUDA simulator's runtime, and the two ways in: as a program's library, and from Python.
#include "api_driver.h"
#include "api_graphs.h"
#include "framework.h"
#include "ptx/control.h"
#include "ptx/integers.h"
#include "ptx/matrices.h"
#include "textures.h"
#include "undefined.h"

namespace oksim {

// A program gets its settings from `opkiln run`, through the environment.
const bool is_program = [] {
  const char* settings = getenv("OPKILN_SIM_SETTINGS");
  int check, count;
  if (!settings ||
      sscanf(settings, "%d %d %llu %zu", &check, &count, &options.seed, &memory.capacity) != 4)
    return false;
  options.check = check, options.count = Counting(count);
  options.samples = check && count != Counting::kEveryBlock;
  if (const char* rates = getenv("OPKILN_SIM_RATES")) timeline.start(rates);
  options.finds_leaks = check;
  is_in_session = true;
  report.path = getenv("OPKILN_SIM_REPORT");
  setvbuf(stdout, nullptr, _IOLBF, 0);
  report_signals();
  atexit([] {
    flush_output();
    counters.write();
    if (options.finds_leaks && !sticky_error) report_leaks();
  });
  // A new thread's stack also holds the program's shared variables, which are far apart.
  pthread_attr_t roomy;
  pthread_attr_init(&roomy);
  pthread_attr_setstacksize(&roomy, 64 << 20);
  pthread_setattr_default_np(&roomy);
  return true;
}();

OKSIM_EXPORT void oksim_set_options(bool check, Counting count, u64 seed) {
  host_guard.open();
  options = {check, count, seed};
  is_in_session = true;
  host_guard.close();
}

// Memory that PyTorch owns. A tensor of the simulated GPU is an allocation already, and stays one.
OKSIM_EXPORT void oksim_lend(uintptr_t start, size_t size, const char* name, bool initialized) {
  if (is_in_tensor(start)) return;
  Region& region = memory.add(start, size, Space::kGlobal, name);
  if (!initialized) region.start_uninitialized();
}

// Device memory that is no allocation yet: parts of it may be lent, and host code may touch none.
OKSIM_EXPORT uintptr_t oksim_reserve(size_t size) {
  host_guard.open();
  Region* region = memory.allocate(size, Space::kGlobal);
  uintptr_t start = region ? region->start : 0;
  memory.regions.erase(start);
  return start;
}

OKSIM_EXPORT void oksim_take_back(uintptr_t start) {
  if (!is_in_tensor(start)) memory.regions.erase(start);
}

OKSIM_EXPORT void oksim_fill(void* start, int byte, size_t size) {
  memset(start, byte, size);
  if (Region* region = memory.find(uintptr_t(start))) region->set_written(uintptr_t(start), size);
}

// Writes a tensor map with the 128-byte swizzle to `map`. Returns why it cannot, or null.
OKSIM_EXPORT const char* oksim_encode_tensor_map(void* map, u32 data_type, u32 rank,
                                                 uintptr_t address, const u64* sizes,
                                                 const u64* strides, const u32* box) {
  const u32 steps[] = {1, 1, 1, 1, 1};
  return ptx::encode_tensor_map(map, data_type, rank, address, sizes, strides, box, steps, 3, 0);
}

// The report since the last call. A fault does not outlive it, as it would on a GPU.
OKSIM_EXPORT const char* oksim_take_report() {
  static std::string taken;
  last_error = sticky_error = cudaSuccess;
  host_guard.open();
  is_in_session = false;
  wait_for(nullptr);
  counters.write();
  taken = report.take();
  if (listener) options = framework_options;
  return taken.c_str();
}

}  // namespace oksim
