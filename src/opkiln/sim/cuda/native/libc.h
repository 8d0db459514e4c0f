// The C library as device code sees it. The linker's --wrap sends the program's calls here.
#pragma once
#undef NDEBUG  // zig defines it, which hides __assert_fail
#include <cassert>

#include "launches.h"
#include "opkiln_sim/ptx.h"

namespace oksim {

inline void* allocate_in_kernel(size_t size) {
  std::lock_guard lock(memory.mutex);
  Region* region = memory.allocate(std::max<size_t>(size, 1), Space::kGlobal);
  if (region && checking && !is_parallel) region->start_uninitialized();
  return region ? reinterpret_cast<void*>(region->start) : nullptr;
}

inline void free_in_kernel(void* address, uintptr_t site) {
  races.settle();
  // The checker may be looking at the region, so its helpers leave that alone.
  if (!address || (options.check && !checking)) return;
  std::unique_lock lock(memory.mutex);
  const bool was_live = memory.release(uintptr_t(address));
  lock.unlock();
  if (!was_live)
    fail({"out-of-bounds", kError, site},
         format("frees %p, which is not a live allocation", address), "free each allocation once",
         cudaErrorIllegalAddress);
  if (checking) sites.forget_regions();
}

OKSIM_EXPORT int __wrap_printf(const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  int result = 0;
  if (in_kernel()) {
    static std::mutex mutex;
    std::lock_guard lock(mutex);
    launch_output.emplace_back(block->id, vformat(pattern, values));
    if (launch_output.size() > 1 << 15) flush_output();
  } else {
    result = vprintf(pattern, values);
  }
  va_end(values);
  return result;
}

OKSIM_EXPORT void __wrap___assert_fail(const char* condition, const char* file, unsigned line,
                                       const char* function) {
  if (!in_kernel()) __assert_fail(condition, file, line, function);
  fail({"assertion", kError, OKSIM_CALLER}, format("fails assert(%s)", condition), "",
       cudaErrorAssert);
}

OKSIM_EXPORT void* __wrap_malloc(size_t size) {
  return in_kernel() ? allocate_in_kernel(size) : malloc(size);
}

OKSIM_EXPORT void __wrap_free(void* address) {
  if (in_kernel()) return free_in_kernel(address, OKSIM_CALLER);
  if (memory.is_device(uintptr_t(address))) {
    report.add({"out-of-bounds", kError, OKSIM_CALLER}, "host code passes device memory to free()",
               "use cudaFree");
    exit(1);
  }
  free(address);
}

OKSIM_EXPORT clock_t __wrap_clock() { return in_kernel() ? ptx::special("clock64") : clock(); }

// A __shared__ variable is thread_local here, and its destructor must never run.
OKSIM_EXPORT int __wrap___cxa_thread_atexit(void (*destroy)(void*), void* object, void* module) {
  return in_kernel() ? 0 : abi::__cxa_thread_atexit(destroy, object, module);
}

// new and new[], then delete and delete[], each without and with a size.
OKSIM_EXPORT void* __wrap__Znwm(size_t size) {
  return in_kernel() ? allocate_in_kernel(size) : ::operator new(size);
}
OKSIM_EXPORT void* __wrap__Znam(size_t) __attribute__((alias("__wrap__Znwm")));
OKSIM_EXPORT void __wrap__ZdlPv(void* address) {
  in_kernel() ? free_in_kernel(address, OKSIM_CALLER) : ::operator delete(address);
}
OKSIM_EXPORT void __wrap__ZdaPv(void*) __attribute__((alias("__wrap__ZdlPv")));
OKSIM_EXPORT void __wrap__ZdlPvm(void*) __attribute__((alias("__wrap__ZdlPv")));
OKSIM_EXPORT void __wrap__ZdaPvm(void*) __attribute__((alias("__wrap__ZdlPv")));

}  // namespace oksim
