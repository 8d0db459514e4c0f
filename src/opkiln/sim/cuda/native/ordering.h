// Accesses through which threads talk to each other: atomics, volatile and fences.
#pragma once
#include "checker.h"

namespace oksim {

// A read that may be waiting for another thread. The scheduler starts more blocks for one that
// keeps at it, and calls it a deadlock if nothing else ever happens.
inline void note_poll(uintptr_t address) {
  Thread::History& history = running->history;
  if (++history.polls > 8) block->spins = true;
  worker->idle_polls = history.polled == address ? worker->idle_polls + 1 : 0;
  history.polled = address;
}

inline void note_progress() { worker->idle_polls = running->history.polls = 0; }

// Giving way at each such access serves spin loops, and also keeps a warp in step, which the old
// style of warp reduction relies on.
inline void on_flag(uintptr_t address, size_t size, bool writes, Access access, uintptr_t site) {
  if (!in_kernel() || !is_device_access(address, size, writes, site)) return;
  running->site = site;
  writes ? note_progress() : note_poll(address);
  give_way();
  if (!checking) return;
  if (writes) races.signal();
  check(address, size, writes, access, site);
  if (!writes) races.acquire();
}

inline void on_volatile(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  on_flag(address, size, writes, Access::kVolatile, site);
}

// While several workers run, an atomic operation holds the lock of its address.
class AddressLock {
 public:
  static AddressLock& of(const void* address) {
    static AddressLock locks[256];
    return locks[uintptr_t(address) / 16 % 256];
  }
  void lock() {
    while (is_parallel && is_held_.exchange(true, std::memory_order_acquire)) sched_yield();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  alignas(64) std::atomic<bool> is_held_{false};
};

inline u64 begin_atomic(void* address, size_t bytes, Atomic kind, uintptr_t site) {
  require_kernel(site);
  running->site = site;
  if (uintptr_t(address) % bytes) fail_misaligned(uintptr_t(address), bytes, site);
  if (checking) {
    races.signal();
    check(uintptr_t(address), bytes, true,
          kind == Atomic::kCompareAndSwap ? Access::kCompareAndSwap : Access::kAtomic, site);
    races.acquire();
  }
  AddressLock::of(address).lock();
  u64 value = 0;
  memcpy(&value, address, bytes);
  return value;
}

u64 atomic_load(void* address, size_t bytes, Atomic kind) {
  return begin_atomic(address, bytes, kind, OKSIM_CALLER);
}

void atomic_store(void* address, size_t bytes, Atomic kind, u64 value) {
  bool changes = kind == Atomic::kUpdate || memcmp(address, &value, bytes);
  if (changes) memcpy(address, &value, bytes);
  AddressLock::of(address).unlock();
  if (changes) return note_progress();
  note_poll(uintptr_t(address));
  if (running->history.polls > 1) give_way();
}

void fence(bool whole_device) {
  require_kernel(OKSIM_CALLER);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (checking) races.publish(whole_device);
}

void sleep() {
  require_kernel(OKSIM_CALLER);
  block->spins = true;
  give_way();
}

}  // namespace oksim
