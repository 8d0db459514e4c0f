// Where shared memory lies, and how the 32-bit addresses of PTX and other blocks reach it.
//
// __shared__ means thread_local, so a variable has one address on each worker, and its contents are
// swapped when the worker turns to another block. A block that is not running is reached through
// its saved contents.
#pragma once
#include "state.h"

namespace oksim {

// A 32-bit address is the block's rank in its cluster, above an offset into the block's window.
constexpr u32 kRankShift = 24, kWindowAlignment = 1024, kNotPlaced = ~0u;
constexpr size_t kMostDynamicShared = 227 << 10;

void* dynamic_shared() {
  require_kernel(OKSIM_CALLER);
  return reinterpret_cast<void*>(worker->shared.back().start);
}

// Lists the shared variables as this worker sees them.
inline void describe_shared_memory() {
  Worker& w = *worker;
  if (!w.buffer) w.buffer = must_have(reserve(kMostDynamicShared + 3 * Memory::kGap));
  uintptr_t base = uintptr_t(launch.call.shared_anchor());
  uintptr_t dynamic = uintptr_t(w.buffer) + 2 * Memory::kGap;
  // The thread_local variables of a module lie at fixed distances from each other.
  for (const Symbol& symbol : launch.module->thread_locals)
    if (symbol.is_called("oksim_shared_anchor")) base -= symbol.offset;
  w.shared.clear();
  for (const Symbol& symbol : launch.module->thread_locals) {
    if (symbol.is_called("oksim_dynamic_shared")) {
      dynamic = base + symbol.offset;
    } else if (!symbol.is_called("oksim_shared_anchor")) {
      w.shared.push_back({base + symbol.offset, symbol.size,
                          symbol.is_guard() ? Space::kUnchecked : Space::kShared,
                          options.check ? "shared variable " + symbol.name() : ""});
    }
  }
  // Cooperative groups keep the state of large tiles in the memory that CUDA reserves.
  w.shared.push_back({uintptr_t(w.buffer), kReservedShared, Space::kUnchecked, "reserved memory"});
  w.shared.push_back({dynamic, launch.dynamic_shared, Space::kShared, "dynamic shared memory"});

  w.window.assign(w.shared.size(), kNotPlaced);
  w.window.end()[-2] = 0;
  w.window.back() = kReservedShared;
  w.window_end = kReservedShared + launch.dynamic_shared;
  w.shared_used.clear();
}

// Points a shared variable at the running block's shadow of it.
inline void attach_shadow(Region& region, SharedCopy& copy) {
  if (region.space != Space::kShared) return;
  Shadow& shadow = copy.shadow;
  if (!shadow.cells.get()) shadow = {Zeros<Cell>(region.words()), Zeros<u8>(region.words())};
  region.cells = shadow.cells.get();
  region.written = shadow.written.get();
}

// From now on the variable is swapped. The checker sees which are used; without it, any may be.
inline void start_using(u32 variable) {
  std::vector<u32>& used = worker->shared_used;
  if (std::find(used.begin(), used.end(), variable) == used.end()) used.push_back(variable);
}

inline void swap_shared_memory(Block* from, Block& to) {
  for (u32 variable : worker->shared_used) {
    Region& region = worker->shared[variable];
    char* start = reinterpret_cast<char*>(region.start);
    if (from) from->shared[variable].contents.assign(start, start + region.size);
    if (auto& saved = to.shared[variable].contents; to.started || launch.has_clusters)
      std::copy(saved.begin(), saved.end(), start);
    if (to.cluster->is_checked) attach_shadow(region, to.shared[variable]);
  }
}

// A byte of some block's shared memory.
struct SharedPlace {
  Block* owner = nullptr;
  u32 variable = 0, offset = 0;

  // Where the running block finds it.
  uintptr_t address() const { return region().start + int(offset); }

  Region& region() const {
    Region& own = worker->shared[variable];
    if (owner == block) return own;
    SharedCopy& copy = owner->shared[variable];
    if (!copy.remote.start) {
      start_using(variable);
      copy.contents.resize(own.size);
      copy.remote = {uintptr_t(copy.contents.data()), own.size, own.space,
                     own.name + " of another block"};
      copy.remote.is_remote = true;
    }
    if (checking) attach_shadow(copy.remote, copy);
    return copy.remote;
  }

  // A variable gets its place in the window when that is first asked for, with a gap before it.
  u32 window_address() const {
    u32& start = worker->window[variable];
    if (start == kNotPlaced) {
      start = (worker->window_end / kWindowAlignment + 1) * kWindowAlignment;
      worker->window_end = start + worker->shared[variable].size;
    }
    return (owner->rank << kRankShift) + start + offset;
  }

  u64 key() const { return u64(owner->rank) << 56 | u64(variable) << 32 | offset; }
};

// How far `address` lies outside [start, start + size). One past the end is the nearest miss.
inline size_t distance(uintptr_t address, uintptr_t start, size_t size) {
  return address < start          ? start - address + 1
         : address - start < size ? 0
                                  : address - start - size + 1;
}

// The place of a pointer, which may be up to `slack` bytes outside its variable. It has no owner if
// the pointer is not to shared memory.
inline SharedPlace place_of_pointer(uintptr_t pointer, size_t slack = 0) {
  SharedPlace best;
  size_t least = slack + 1;
  auto consider = [&](Block& owner, u32 variable, const Region& region) {
    if (size_t gap = distance(pointer, region.start, region.size); region.start && gap < least)
      least = gap, best = {&owner, variable, u32(pointer - region.start)};
  };
  for (u32 variable = worker->shared.size(); least && variable--;)
    consider(*block, variable, worker->shared[variable]);
  if (!least || !launch.has_clusters) return best;
  for (Block& other : block->cluster->blocks)
    for (u32 variable : worker->shared_used)
      if (&other != block) consider(other, variable, other.shared[variable].remote);
  return best;
}

// The place of a 32-bit address, in the variable that it is nearest to.
inline SharedPlace place_in_window(u32 address, Block& owner) {
  SharedPlace best;
  size_t least = -1;
  address %= 1 << kRankShift;
  for (u32 variable = worker->window.size(); least && variable--;) {
    u32 start = worker->window[variable];
    size_t gap = distance(address, start, worker->shared[variable].size);
    if (start != kNotPlaced && gap < least) least = gap, best = {&owner, variable, address - start};
  }
  return best;
}

inline Block& block_of_rank(u64 rank, uintptr_t site) {
  std::vector<Block>& blocks = block->cluster->blocks;
  if (rank >= blocks.size())
    fail({"out-of-bounds", kError, site},
         format("reaches for block %llu of a cluster of %zu", rank, blocks.size()),
         "check the rank against the cluster's size", cudaErrorIllegalAddress);
  return blocks[rank];
}

// Another block's shared memory exists only while that block runs.
inline void require_present(const Block& other, uintptr_t site) {
  if (!checking || (other.started && other.live)) return;
  fail({"out-of-bounds", kError, site},
       "uses the shared memory of block " + spelled(other.index) +
           (other.started ? ", which has exited" : ", which may not have started"),
       "synchronize the cluster before the first such access, and again before any block exits",
       cudaErrorIllegalAddress);
}

}  // namespace oksim
