// Accesses through which threads talk to each other: atomics, volatile, fences and async copies.
#pragma once
#include "checker.h"

namespace oksim {

// A read that may be waiting for another thread. The scheduler starts more blocks for one that
// keeps at it, and calls it a deadlock if nothing else ever happens.
inline void note_poll(uintptr_t address) {
  Thread::History& history = running->history;
  if (++history.polls > 8) block->spins = true;
  launch.idle_polls = history.polled == address ? launch.idle_polls + 1 : 0;
  history.polled = address;
}

inline void note_progress() { launch.idle_polls = running->history.polls = 0; }

// Giving way at each volatile access serves spin loops, and also keeps a warp in step, which the
// old style of warp reduction relies on.
inline void on_volatile(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  if (!is_device_access(address, size, writes, site)) return;
  running->site = site;
  writes ? note_progress() : note_poll(address);
  give_way();
  if (!options.check) return;
  if (writes) races.signal();
  check(address, size, writes, Access::kVolatile, site);
  if (!writes) races.acquire();
}

u64 atomic_load(void* address, size_t bytes, Atomic kind) {
  require_kernel(OKSIM_CALLER);
  running->site = OKSIM_CALLER;
  if (uintptr_t(address) % bytes) fail_misaligned(uintptr_t(address), bytes, OKSIM_CALLER);
  if (options.check) {
    races.signal();
    check(uintptr_t(address), bytes, true,
          kind == Atomic::kCompareAndSwap ? Access::kCompareAndSwap : Access::kAtomic,
          OKSIM_CALLER);
    races.acquire();
  }
  u64 value = 0;
  memcpy(&value, address, bytes);
  return value;
}

void atomic_store(void* address, size_t bytes, Atomic kind, u64 value) {
  if (kind == Atomic::kUpdate || memcmp(address, &value, bytes)) {
    memcpy(address, &value, bytes);
    return note_progress();
  }
  note_poll(uintptr_t(address));
  if (running->history.polls > 1) give_way();
}

void fence(bool whole_device) {
  require_kernel(OKSIM_CALLER);
  if (options.check) races.publish(whole_device);
}

void sleep() {
  require_kernel(OKSIM_CALLER);
  block->spins = true;
  give_way();
}

void copy_async(void* to, const void* from, size_t bytes, size_t source_bytes) {
  if (uintptr_t(to) % bytes) fail_misaligned(uintptr_t(to), bytes, OKSIM_CALLER);
  if (source_bytes && uintptr_t(from) % bytes)
    fail_misaligned(uintptr_t(from), bytes, OKSIM_CALLER);
  running->copies.push_back(
      {to, from, bytes, source_bytes, running->history.copy_groups, OKSIM_CALLER});
  if (!options.check) return;
  if (source_bytes) check_read(uintptr_t(from), source_bytes, OKSIM_CALLER);
  check_write(uintptr_t(to), bytes, OKSIM_CALLER);
  // Until the wait, the destination holds no value.
  sites.slots[sites.number(OKSIM_CALLER, true, Access::kPlain)].region->set_written(uintptr_t(to),
                                                                                    bytes, false);
}

void commit_copies() { ++running->history.copy_groups; }

void wait_copies(unsigned groups_left) {
  auto& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + groups_left < running->history.copy_groups; ++copy) {
    if (options.check)
      check(uintptr_t(copy->to), copy->bytes, true, Access::kPlain, copy->site, false);
    memset(copy->to, 0, copy->bytes);
    memcpy(copy->to, copy->from, copy->source_bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace oksim
