// How the checker follows the work that runs in the background: copies, and wgmma's reads.
//
// The simulator does such work when it is issued. The checker records it as ending only at its
// wait, so data that is used too early, or overwritten too early, is a finding in any schedule.
#pragma once
#include "mbarriers.h"

namespace oksim::ptx {

// A write that threads may see only through this mbarrier.
inline void check_reported_write(uintptr_t address, size_t bytes, const Mbarrier& barrier,
                                 MbarrierOrder& order, uintptr_t site) {
  u32 number = visit_site(address, bytes, true, Access::kPlain, site);
  check_words(address, bytes, races.record_of_copy(number, barrier.owner(), order));
}

OKSIM_COLD inline void tell_of_early_store(const Record& store, const AsyncUse& use, size_t word,
                                           const Region& region, bool lacks_fence) {
  uintptr_t store_site = sites.slots[store.site].address;
  Finding finding{"missing-sync", kError, store_site, use.site};
  if (lacks_fence) finding = {"missing-sync", kWarning, use.site, store_site};
  if (!report.is_new(finding)) return;
  std::string where = place(region.start + 4 * word, 4, region);
  if (lacks_fence)
    return report.add(finding,
                      who() + " lets TMA or wgmma read " + where +
                          ", which an ordinary store wrote at {other} with no proxy fence since",
                      "call fence.proxy.async after the stores, and before the barrier");
  report.add(finding,
             launch.call.name + (": " + where) +
                 " is written while the wgmma or bulk copy at {other} may still be reading it",
             "wait for its group before reusing the buffer");
}

// Checks a read of shared memory. Stores since the stamp `since` are faults too.
inline void check_background_read(const AsyncUse& use, u32 since, bool is_start,
                                  bool needs_values) {
  u32 number = visit_site(use.address, use.bytes, false, Access::kPlain, use.site);
  const Region& region = *sites.slots[number].region;
  if (region.space != Space::kShared) return;
  check_words(use.address, use.bytes, races.record(0, number, false, false), needs_values);
  block->stamp_used = true;
  for (size_t at = use.address - region.start, end = at + use.bytes; at < end; at += 4)
    if (const Record* store = races.store_since(region, at / 4, since))
      if (!is_start || !store->by_mbarrier)
        return tell_of_early_store(*store, use, at / 4, region, is_start);
}

// `reads` collects a thread's reads, and `group` is the number of the group that this one joins.
inline void start_read(std::vector<AsyncUse>& reads, u32 group, uintptr_t address, size_t bytes,
                       uintptr_t site, bool needs_values = true) {
  if (!checking) return;
  running->history.has_leftovers = block->keeps_horizon = true;
  AsyncUse use{address, u32(bytes), group, 0, site};
  check_background_read(use, block->proxy_fenced, true, needs_values);
  AsyncUse* last = reads.empty() ? nullptr : &reads.back();
  if (last && !last->issued && last->address + last->bytes == address) {
    last->bytes += bytes;
  } else {
    reads.push_back(use);
  }
}

// Call this after all the `start_read`s of one instruction.
inline void stamp_reads(std::vector<AsyncUse>& reads) {
  for (auto use = reads.rbegin(); use != reads.rend() && !use->issued; ++use)
    use->issued = races.advance();
}

// Removes the entries of all but the newest `left` of `committed` groups, and visits them.
template <class Entry, class Visit>
void end_groups(std::vector<Entry>& entries, u32 committed, u64 left, Visit visit) {
  auto entry = entries.begin();
  for (; entry != entries.end() && entry->group + left < committed; ++entry) visit(*entry);
  entries.erase(entries.begin(), entry);
}

inline void end_reads(std::vector<AsyncUse>& reads, u32 committed, u64 left) {
  end_groups(reads, committed, left,
             [](const AsyncUse& use) { check_background_read(use, use.issued, false, false); });
}

}  // namespace oksim::ptx
