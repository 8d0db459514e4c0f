// The simulator as a framework's device. The framework keeps its tensors in device memory, computes
// on them from the host, and hears of each launch and finding as it happens.
#pragma once
#include "launches.h"

namespace oksim {

inline Options framework_options;
inline constexpr char kTensor[] = "tensor";

inline bool is_in_tensor(uintptr_t address) {
  const Region* region = memory.is_device(address) ? memory.find(address) : nullptr;
  return region && region->name == kTensor;
}

OKSIM_EXPORT void oksim_listen(Listener to, bool check, u64 seed, size_t capacity) {
  listener = to, memory.capacity = capacity;
  options = {check, Counting::kNone, seed};
  options.samples = check;
  framework_options = options;
  // Some findings end the process, and the listener has not heard of those.
  atexit([] {
    if (const char* error = report.lines.empty() ? nullptr : tell_listener(""))
      fprintf(stderr, "%s\n", error);
  });
}

// Waits for all work, and lets the host touch device memory until the next call of the runtime.
OKSIM_EXPORT void oksim_open_to_host() {
  std::lock_guard lock(device_lock);
  host_guard.open();
  wait_for(nullptr);
}

OKSIM_EXPORT void* oksim_allocate(size_t size) {
  std::lock_guard lock(device_lock);
  oksim_open_to_host();
  Region* region = memory.allocate(size, Space::kGlobal);
  if (region) region->name = kTensor;
  return region ? reinterpret_cast<void*>(region->start) : nullptr;
}

OKSIM_EXPORT void oksim_free(void* start) {
  constexpr size_t kMostRemembered = 4096;
  static auto& freed = *new std::deque<uintptr_t>;
  std::lock_guard lock(device_lock);
  oksim_open_to_host();
  if (!memory.release(uintptr_t(start))) return;
  Region& region = *memory.find(uintptr_t(start));
  region.name = "tensor, which has been freed";
  // A fresh mapping gives back the page tables too, and merges with its neighbours.
  mmap(start, region.size, PROT_READ | PROT_WRITE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  freed.push_back(region.start);
  if (freed.size() > kMostRemembered) memory.regions.erase(freed.front()), freed.pop_front();
}

// A new tensor holds NaN or -1, so that what no kernel writes shows in the results too.
OKSIM_EXPORT void oksim_set_undefined(void* start, size_t size) {
  std::lock_guard lock(device_lock);
  memset(start, 0xff, size);
  if (framework_options.check) memory.find(uintptr_t(start))->start_uninitialized();
}

OKSIM_EXPORT void oksim_set_written(uintptr_t start, size_t size) {
  std::lock_guard lock(device_lock);
  if (Region* region = memory.find(start); region && region->holds(start, size))
    region->set_written(start, size);
}

// Gives the start and size of the live allocation that holds the address, or that is nearest to it.
OKSIM_EXPORT bool oksim_allocation_near(uintptr_t address, size_t* found) {
  std::lock_guard lock(device_lock);
  const Region* region = memory.find(address);
  if (!region) region = nearest_region(address);
  if (!region || region->space == Space::kFreed) return false;
  return found[0] = region->start, found[1] = region->size, true;
}

}  // namespace oksim
