// A simple L1 and L2, which start empty in each launch.
//
// The simulator runs few blocks at a time, where a GPU runs thousands that crowd each other out.
// So a block finds a sector again only if what it has fetched since then fits its share of a cache.
#pragma once
#include "basics.h"
#include "cost.h"

namespace oksim {

class Caches {
 public:
  enum Level { kL1, kL2, kDram };

  // Sectors that a block had to fetch from DRAM again, because it came back to them too late.
  u64 refetched = 0;

  void begin_launch(const Geometry& g, double processors, double shared_kib, double shared_bytes,
                    double l2_mib) {
    if (!own_.get()) own_ = Zeros<Own>(kOwnSlots), any_ = Zeros<Any>(kAnySlots);
    const double on_one = std::min(g.resident, std::ceil(g.blocks / processors));
    // An SM's store has 28 KiB more than its shared memory, and L1 is all that blocks leave of it.
    l1_share_ = ((shared_kib + 28) * 1024 - g.resident * shared_bytes) / 32 / on_one;
    // Data is copied between the two halves of a large L2, so only half of its size counts.
    l2_sectors_ = l2_mib * (1 << 20) / 32 / 2;
    l2_share_ = l2_sectors_ / std::min(g.blocks, g.resident * processors);
    ++launch_;
    refetched = fetched_ = 0;
  }

  // Touches the bytes of `sector` that `mask` names. `clock` is the block's count of its misses.
  // `effort` is charged, and must live as long as the launch.
  Level touch(u32 block, u32& clock, u64 sector, u32 mask, bool writes, Effort& effort) {
    const u64 key = 2 * sector + writes;
    const u32 age = age_of(block, clock, key);
    // What a block has written lies in L2 for it to read.
    const u32 either = writes ? age : std::min(age, age_of(block, clock, key + 1));
    Level level = !writes && age <= l1_share_ ? kL1 : kL2;
    if (level != kL1) (writes ? effort.l2_writes : effort.l2_reads) += 1;
    effort.partial_writes += writes && ~mask;
    own(block, key) = {key, launch_, block, clock += level != kL1};

    Any& any = any_.get()[slot(key, 0) % kAnySlots];
    const bool is_known = any.key == key && any.launch == launch_;
    const bool is_lost = either != kNever && either > l2_share_ && any.block == block;
    const bool is_near = either <= l2_share_ || (is_known && fetched_ - any.used < l2_sectors_);
    if (level != kL1 && (is_lost || !is_near)) {
      level = kDram, effort.dram_sectors += 1, refetched += is_lost;
      any = {key, launch_, block, ++fetched_, 0, &effort};
    } else if (!is_known) {
      return level;
    }
    any.payer->dram_bytes_used += __builtin_popcount(mask & ~any.mask);
    any.mask |= mask, any.used = fetched_;
    return level;
  }

 private:
  // Both tables are direct-mapped, and so forget the oldest sectors of a large launch.
  static constexpr size_t kOwnSlots = 1 << 18, kAnySlots = 1 << 20;
  static constexpr u32 kNever = ~0u;
  struct Own {
    u64 key;
    u32 launch, block, used;
  };
  struct Any {
    u64 key;
    u32 launch, block, used, mask;
    Effort* payer;
  };
  Zeros<Own> own_;
  Zeros<Any> any_;
  u32 launch_ = 0, fetched_ = 0;
  double l1_share_, l2_share_, l2_sectors_;

  // Neighbouring sectors get neighbouring slots, for the sake of the host's own caches.
  static u64 slot(u64 key, u64 block) {
    const u64 mixed = ((key >> 4) + (block << 44)) * 0x9e3779b97f4a7c15;
    return (mixed >> 40) + (key & 15);
  }
  Own& own(u32 block, u64 key) { return own_.get()[slot(key, block) % kOwnSlots]; }
  u32 age_of(u32 block, u32 clock, u64 key) {
    const Own& seen = own(block, key);
    return seen.key == key && seen.launch == launch_ && seen.block == block ? clock - seen.used
                                                                            : kNever;
  }
};

}  // namespace oksim
