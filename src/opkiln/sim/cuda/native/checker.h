// The check of one memory access: is it inside something, does it read a value, does it race?
#pragma once
#include "counters.h"
#include "dealer.h"
#include "threads.h"
#include "tracing.h"

namespace oksim {

// The region that an address most likely belongs to, for a message.
inline const Region* nearest_region(uintptr_t address) {
  if (running)
    if (SharedPlace shared = place_of_pointer(address); shared.owner) return &shared.region();
  const Region* nearest = nullptr;
  size_t least = 16 << 20;
  auto consider = [&](const Region& region) {
    size_t distance = address < region.start
                          ? region.start - address
                          : std::max(address - region.start, region.size) - region.size;
    if (distance < least) nearest = &region, least = distance;
  };
  for (auto& entry : memory.regions)
    if (entry.second.space != Space::kVariable || entry.second.holds(address, 1))
      consider(entry.second);
  if (running)
    for (const Region& region : worker->shared)
      if (region.space == Space::kShared) consider(region);
  // Shared variables lie in the host's heap, so mere nearness says little.
  return nearest && (nearest->space != Space::kShared || least < Memory::kGap / 2) ? nearest
                                                                                   : nullptr;
}

inline std::string place(uintptr_t address, size_t size) {
  const Region* region = nearest_region(address);
  return region ? place(address, size, *region)
                : format("%zu byte%s at 0x%zx", size, size == 1 ? "" : "s", address);
}

[[noreturn]] OKSIM_COLD inline void fail_out_of_bounds(uintptr_t address, size_t size, bool writes,
                                                       uintptr_t site) {
  const Region* region = nearest_region(address);
  const char* hint =
      "pass memory from cudaMalloc, not a pointer to the host's or to another thread's local "
      "variable";
  if (region) hint = "check the index against the size, in the last block too";
  if (region && region->space == Space::kFreed) hint = "free it only after its last use";
  if (region && region == &worker->shared.back())
    hint = "the third launch argument is the size of this memory, in bytes";
  fail({"out-of-bounds", kError, site},
       (writes ? "writes " : "reads ") + place(address, size) +
           (region ? "" : ", which is not device memory"),
       hint, cudaErrorIllegalAddress);
}

inline void refuse_host_variable(uintptr_t address, const Site& site) {
  for (const Symbol& symbol : launch.module->host_variables)
    if (address - launch.module->bias - symbol.offset < symbol.size)
      fail({"out-of-bounds", kError, site.address},
           (site.writes ? "writes " : "reads ") + symbol.name() +
               ", which is a variable of the host",
           "pass its value as an argument, or declare it __device__ or __constant__",
           cudaErrorIllegalAddress);
}

__attribute__((noinline)) inline Region* locate(uintptr_t address, size_t size, const Site& site) {
  if (SharedPlace shared = place_of_pointer(address); shared.owner) {
    Region& region = shared.region();
    if (!region.holds(address, size)) fail_out_of_bounds(address, size, site.writes, site.address);
    start_using(shared.variable);
    attach_shadow(region, shared.owner->shared[shared.variable]);
    if (shared.owner != block) require_present(*shared.owner, site.address);
    return &region;
  }
  // clang traces the reads of threadIdx and blockIdx.
  static Region unchecked{0, size_t(-1)};
  for (const uint3* index : {&builtin::threadIdx, &builtin::blockIdx})
    if (address - uintptr_t(index) < sizeof *index) return &unchecked;
  std::unique_lock lock(memory.mutex);
  Region* region = memory.find(address);
  lock.unlock();
  if (!region) refuse_host_variable(address, site);
  if (!region) region = launch.image.holds(address, size) ? &launch.image : &launch.runtime_image;
  if (!region->holds(address, size) || region->space == Space::kFreed)
    fail_out_of_bounds(address, size, site.writes, site.address);
  if (!region->cells && region->space != Space::kUnchecked) {
    region->shadow.cells = Zeros<Cell>(region->words());
    region->cells = region->shadow.cells.get();
  }
  region->last_stamp = races.first_stamp();
  region->has_transfers =
      std::any_of(unfinished.transfers.begin(), unfinished.transfers.end(), [&](auto& each) {
    return region->holds(each.span.start, 1) && !each.is_in(streams.before_current);
  });
  if (region->is_watchable()) memory.watched.insert(region);
  return region;
}

// Checks an access against the copies and fills of other streams.
__attribute__((noinline)) inline void check_against_transfers(uintptr_t address, size_t size,
                                                              const Site& site) {
  for (const Unfinished::Transfer& other : unfinished.transfers) {
    if (other.is_in(streams.before_current) || !(other.writes || site.writes) ||
        !other.span.first_shared_with({address, size, size, 1}))
      continue;
    if (Finding finding{"race", kError, site.address, other.site}; report.is_new(finding))
      report.add(finding,
                 who() + (site.writes ? " writes " : " reads ") +
                     place(address, size, *site.region) + in_another_stream(other, other.writes),
                 kOrderStreams);
  }
}

// A struct with padding is rightly copied with some bytes unset, so only a wholly unset read is an
// error.
OKSIM_COLD inline void tell_of_unset(uintptr_t address, size_t size, const Site& site,
                                     bool wholly) {
  if (options.count == Counting::kSurvey) return;  // A survey keeps no record of ordinary stores.
  Finding finding{"uninitialized", wholly ? kError : kWarning, site.address};
  if (!report.is_new(finding)) return;
  report.add(
      finding,
      who() + " reads " + place(address, size, *site.region) +
          (wholly ? " that nothing has written" : ", of which some were never written"),
      site.region->space == Space::kShared
          ? "shared memory starts undefined in every block: write it, then call __syncthreads()"
          : "new device memory is undefined: fill it with cudaMemset, cudaMemcpy or a kernel");
}

OKSIM_COLD inline void tell_of_pending_copy(uintptr_t address, size_t size, const Site& site,
                                            size_t word) {
  const Record* copy = races.store_since(*site.region, word, 0);
  Finding finding{"missing-sync", kError, site.address, copy ? sites.slots[copy->site].address : 0};
  if (!report.is_new(finding)) return;
  report.add(finding,
             who() + (site.writes ? " writes " : " reads ") + place(address, size, *site.region) +
                 " that the cp.async at {other} may still be writing",
             "commit the copy and wait for its group; other threads need a barrier after that");
}

// Returns the site's number, having found the region of this access.
OKSIM_INLINE u32 visit_site(uintptr_t address, size_t size, bool writes, Access access,
                            uintptr_t caller) {
  if (writes) races.settle();
  u32 number = sites.number(caller, writes, access);
  Site& site = sites.slots[number];
  // Whether another block is present has to be asked at every access.
  if (!site.region->holds(address, size) || site.region->is_remote)
    site.region = locate(address, size, site);
  return number;
}

// Checks an access, of which `mine` is the record, word by word.
OKSIM_INLINE void check_words(uintptr_t address, size_t size, Record mine,
                              bool needs_values = true) {
  const Site& site = sites.slots[mine.site];
  Region& region = *site.region;
  size_t begin = address - region.start, end = begin + size;
  u32 any_set = 0, any_unset = 0;
  for (size_t word = begin / 4; 4 * word < end; ++word, ++checked_words) {
    u32 bytes = mine.bytes = bytes_in_word(word, begin, end);
    if (region.written && region.written[word] >> 4 & bytes)
      return tell_of_pending_copy(address, size, site, word);
    races.visit(region, word, mine);
    if (!region.written) continue;
    any_set |= bytes & region.written[word];
    any_unset |= bytes & ~region.written[word];
    if (mine.writes) region.written[word] |= bytes;
  }
  if (any_unset && needs_values && (!mine.writes || site.access >= Access::kAtomic))
    tell_of_unset(address, size, site, !any_set);
}

OKSIM_INLINE void check_inline(uintptr_t address, size_t size, bool writes, Access access,
                               uintptr_t caller, bool counted) {
  u32 number = visit_site(address, size, writes, access, caller);
  Region& region = *sites.slots[number].region;
  if (region.space == Space::kUnchecked) return;
  if (region.has_transfers) check_against_transfers(address, size, sites.slots[number]);
  if (options.count != Counting::kSurvey)
    check_words(address, size, races.record(0, number, writes, access != Access::kPlain));

  block->stamp_used = true;
  if (writes) running->history.wrote = true;
  if (access == Access::kPlain) worker->idle_polls = 0, block->has_news |= writes;
  // A variable may be __constant__, which has a cache of its own, so only atomics count there.
  if (counting && counted && !running->history.is_in_tile &&
      (region.space != Space::kVariable || access >= Access::kAtomic))
    counters.add(sites.slots[number], address, size);
}

__attribute__((noinline)) inline void check(uintptr_t address, size_t size, bool writes,
                                            Access access, uintptr_t site, bool counted = true) {
  check_inline(address, size, writes, access, site, counted);
}

// The accumulators of a wgmma are variables of the thread, and out of bounds to it until the wait.
OKSIM_COLD inline void check_accumulators(uintptr_t address, bool writes, uintptr_t site) {
  for (const AsyncUse& use : running->accumulators) {
    Finding finding{"missing-sync", kError, site, use.site};
    if (address - use.address >= use.bytes || !report.is_new(finding)) continue;
    report.add(finding,
               who() + (writes ? " writes" : " reads") +
                   " an accumulator that the wgmma at {other} may still be writing",
               "first call wgmma.commit_group and wgmma.wait_group");
  }
}

inline void make_room_to_count() {
  if (counters.is_crowded() && !races.has_suspects()) give_way();
}

// The commonest access by far: a known site reads a whole word that is set, and races with nothing.
OKSIM_INLINE bool read_quickly(uintptr_t address, size_t size, uintptr_t caller) {
  u32 number = Sites::first_slot(caller, false);
  if (size != 4 || !sites.is_at(number, caller, false) || counting) return false;
  Region& region = *sites.slots[number].region;
  size_t offset = address - region.start, word = offset / 4;
  if (offset % 4 || word >= region.size / 4 || !region.cells || region.is_remote ||
      region.has_transfers)
    return false;
  if (region.written && region.written[word] != 15) return false;
  block->stamp_used = true;
  worker->idle_polls = 0;
  ++checked_words;
  return races.join_quickly(region, word, races.record(15, number, false, false));
}

__attribute__((noinline)) inline void check_read(uintptr_t address, size_t size, uintptr_t site) {
  make_room_to_count();
  check_inline(address, size, false, Access::kPlain, site, true);
}
__attribute__((noinline)) inline void check_write(uintptr_t address, size_t size, uintptr_t site) {
  make_room_to_count();
  check_inline(address, size, true, Access::kPlain, site, true);
}

// False for a thread's own variables and parameters.
OKSIM_INLINE bool is_device_access(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  if (!on_running_stack(address))
    return address - uintptr_t(launch.call.parameters) >= launch.call.parameter_bytes;
  if (checking && !running->accumulators.empty()) check_accumulators(address, writes, site);
  return false;
}

OKSIM_COLD inline void stop_for_budget() {
  budget.stop_launch();
  running->switch_to(worker->scheduler);
}

OKSIM_INLINE void on_access(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  if (!checking || !is_device_access(address, size, writes, site)) return;
  if (checked_words > budget.last_word) stop_for_budget();
  if (writes) return check_write(address, size, site);
  if (!read_quickly(address, size, site)) check_read(address, size, site);
}

[[noreturn]] OKSIM_COLD inline void fail_misaligned(uintptr_t address, size_t alignment,
                                                    uintptr_t site) {
  const Region* region = nearest_region(address);
  std::string where = region ? format(" (offset %zd of the %zu-byte %s)", address - region->start,
                                      region->size, region->name.c_str())
                             : "";
  fail({"misaligned", kError, site},
       format("uses address 0x%zx%s, which is not a multiple of %zu", address, where.c_str(),
              alignment),
       "a wide access needs an address that is a multiple of its width; check the offset and the "
       "row length",
       cudaErrorMisalignedAddress);
}

void require_aligned(const void* address, size_t alignment) {
  if (uintptr_t(address) % alignment) fail_misaligned(uintptr_t(address), alignment, OKSIM_CALLER);
}

// A warp moves a wmma tile in pieces of 16 bytes, and goes down its lines first, as ldmatrix does.
void begin_tile(const void* start, size_t pitch, size_t line_bytes, size_t lines, bool writes) {
  if (!counting) return;
  const uintptr_t site = OKSIM_CALLER;
  running->history.is_in_tile = true;
  for (size_t piece = running->lane(); piece < lines * line_bytes / 16; piece += 32) {
    const uintptr_t address = uintptr_t(start) + piece % lines * pitch + piece / lines * 16;
    if (on_running_stack(address)) return;
    const Site& own = sites.slots[visit_site(address, 16, writes, Access::kPlain, site)];
    if (own.region->space != Space::kUnchecked) counters.add(own, address, 16);
  }
}

void end_tile() { running->history.is_in_tile = false; }

}  // namespace oksim
