// Races between a copy or the host on one side, and unfinished work on the other. Host code is not
// traced, so its accesses are caught by taking away its right to the pages.
#pragma once
#include <signal.h>

#include "checker.h"

namespace oksim {

struct Overlap {
  const Operation* other = nullptr;
  uintptr_t other_site, address;
  bool other_writes;
};

// Finds an operation that `known` lacks, and that conflicts with an access to the span.
inline Overlap find_overlap(const Region& region, const Span& span, bool writes,
                            const Clock& known) {
  for (const Unfinished::Transfer& transfer : unfinished.transfers)
    if ((writes || transfer.writes) && !transfer.is_in(known))
      if (uintptr_t address = transfer.span.first_shared_with(span))
        return {&transfer, transfer.site, address, transfer.writes};

  auto is_unknown = [&](const Operation& kernel) { return !kernel.is_in(known); };
  const u64 oldest = unfinished.oldest_stamp();
  if (!region.cells || region.last_stamp < oldest ||
      std::none_of(unfinished.kernels.rbegin(), unfinished.kernels.rend(), is_unknown))
    return {};
  for (size_t row = 0; row < span.rows; ++row) {
    const size_t begin = span.start + row * span.pitch - region.start, end = begin + span.width;
    for (size_t word = begin / 4; 4 * word < end; ++word)
      for (Record record : region.cells[word].records)
        if (record.stamp >= oldest && (writes || record.writes) && !record.synchronizes &&
            record.bytes & bytes_in_word(word, begin, end))
          if (const Operation* kernel = unfinished.maker_of(record, known))
            return {kernel, sites.slots[record.site].address,
                    std::max(region.start + 4 * word, span.start), bool(record.writes)};
  }
  return {};
}

// The current operation, which is no kernel, reads or writes the span.
inline void check_transfer(Region& region, const Span& span, bool writes, uintptr_t site) {
  if (Overlap found = find_overlap(region, span, writes, streams.before_current); found.other) {
    Finding finding{"race", kError, site, found.other_site};
    if (report.is_new(finding))
      report.add(finding,
                 streams.current.name + std::string(writes ? " writes " : " reads ") +
                     place(found.address, 1, region) +
                     in_another_stream(*found.other, found.other_writes),
                 kOrderStreams);
  }
  unfinished.add({streams.current, span, writes, site});
  if (region.is_watchable()) memory.watched.insert(&region);
}

// Between operations, device memory is closed to the host. So is the managed and pinned memory that
// unfinished work has touched.
class HostGuard {
 public:
  void open() {
    if (!is_closed_) return;
    is_closed_ = false;
    protect(memory.arena, memory.used[0] + Memory::kGap, PROT_READ | PROT_WRITE);
    for (Region* region : memory.watched)
      protect(region->start, region->size, PROT_READ | PROT_WRITE);
  }

  void close() {
    if (!options.check || !memory.arena) return;
    static const bool is_installed = install();
    is_closed_ = is_installed;
    readable_.clear();
    protect(memory.arena, memory.used[0] + Memory::kGap, PROT_NONE);
    for (auto region = memory.watched.begin(); region != memory.watched.end();) {
      if (!is_busy(**region)) {
        region = memory.watched.erase(region);
      } else {
        protect((*region)->start, (*region)->size, PROT_NONE);
        ++region;
      }
    }
  }

 private:
  bool is_closed_ = false;
  std::set<uintptr_t> readable_;  // pages that the host has read without harm
  struct sigaction previous_;

  static void protect(uintptr_t start, size_t size, int rights) {
    mprotect(reinterpret_cast<void*>(start), size, rights);
  }

  static bool is_busy(const Region& region) {
    for (const Unfinished::Transfer& transfer : unfinished.transfers)
      if (region.holds(transfer.span.start, 1)) return true;
    return region.last_stamp >= unfinished.oldest_stamp();
  }

  bool install();

  // Returns false if the fault is an ordinary crash.
  bool handle(uintptr_t address, uintptr_t site) {
    if (in_kernel() || address - memory.arena >= 2 * memory.half_arena) return false;
    std::lock_guard lock(device_lock);
    if (memory.is_device(address)) {
      report.add({"out-of-bounds", kError, site},
                 "host code uses device memory: " + place(address, 1),
                 "copy it with cudaMemcpy, or allocate it with cudaMallocManaged");
      exit(1);
    }
    // A page is first opened for reading. A second fault on it can only be a write.
    const uintptr_t page = address & -uintptr_t(getpagesize());
    const bool writes = !readable_.insert(page).second;
    Region* region = memory.find(address);
    Overlap found =
        region ? find_overlap(*region, {address, 1, 1, 1}, writes, streams.waited_for) : Overlap{};
    protect(page, 1, writes || found.other ? PROT_READ | PROT_WRITE : PROT_READ);
    if (Finding finding{"race", kError, site, found.other_site};
        found.other && report.is_new(finding))
      report.add(finding,
                 std::string(writes ? "host code writes " : "host code uses ") +
                     place(address, 1, *region) + " that " + found.other->name +
                     (found.other_writes ? " writes" : " reads") +
                     " at {other}, without having waited for it",
                 "launches and asynchronous copies return at once; call cudaDeviceSynchronize() or "
                 "cudaStreamSynchronize() first");
    return true;
  }
};

inline HostGuard& host_guard = *new HostGuard;

inline bool HostGuard::install() {
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  action.sa_sigaction = [](int, siginfo_t* info, void* context) {
    // On return the instruction runs again, and a crash then meets the handler that was there
    // before.
    if (!host_guard.handle(uintptr_t(info->si_addr), interrupted_at(context) + 1))
      sigaction(SIGSEGV, &host_guard.previous_, nullptr);
  };
  return sigaction(SIGSEGV, &action, &previous_) == 0;
}

}  // namespace oksim
