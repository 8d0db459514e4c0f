// Two accesses race if they share a byte, one writes, and nothing orders them. The verdict comes
// from that order, not from how the threads happened to be scheduled.
//
// Time is counted in stamps. A block takes a new one whenever it synchronises, and each access is
// recorded with its block's stamp. An earlier access is ordered before this thread's if
//   - it belongs to this thread, or to a launch that this one follows (see streams.h);
//   - a barrier, or a warp operation of both threads, came after its stamp;
//   - its block *published* the stamp by a fence, and this thread later *acquired* by an atomic or
//     a volatile read. An atomic or volatile write with no fence only *signals*, which is enough
//     within a block and earns a warning between blocks;
//   - this thread's clock has its stamp. A clock has an entry for each *agent* of the cluster: a
//     thread, a whole block, or an mbarrier, which stands for the copies that report to it.
#pragma once
#include <deque>

#include "shared_memory.h"
#include "sites.h"
#include "streams.h"

namespace oksim {

class Races {
 public:
  void begin_launch() {
    first_ += stamps_.size();
    stamps_.assign(1, {});
    oldest_ = std::min(unfinished.oldest_stamp(), first_stamp());
  }

  u64 first_stamp() const { return first_ + 1; }

  void begin_block(Block& b) {
    b.unfenced.clear();
    b.unsignalled.clear();
    b.acquired = b.acquired_by_any = 0;
    b.has_news = false;
    b.known = nullptr;
    b.mbarriers.clear();
    take_stamp(b);
    b.barrier_stamp = b.proxy_fenced = b.stamp;
    b.horizon = b.cluster->blocks[0].barrier_stamp;
    b.keeps_horizon = launch.has_clusters;
  }

  void pass_barrier() {
    block->barrier_stamp = advance();
    block->acquired = std::max(block->acquired, block->acquired_by_any);
    if (!block->keeps_horizon) block->horizon = block->barrier_stamp;
    if (!block->cluster->has_clocks) return;
    for (Thread* thread : block->at_barrier) {
      block->known = joined(block->known, std::exchange(thread->known, nullptr));
      block->acquired = std::max(block->acquired, thread->history.acquired);
    }
  }

  void pass_warp_operation(Warp& warp, u32 mask, u32 lanes) {
    u32 stamp = advance(), acquired = 0;
    if (block->acquired_by_any > block->acquired || block->cluster->has_clocks) {
      for_each_lane(lanes, [&](u32 lane) {
        acquired = std::max(acquired, warp.lanes[lane]->history.acquired);
      });
      for_each_lane(lanes, [&](u32 lane) { warp.lanes[lane]->history.acquired = acquired; });
    }
    if (block->cluster->has_clocks) {
      Knowledge all;
      for_each_lane(lanes, [&](u32 lane) {
        if (warp.lanes[lane]->known != all) all = oksim::joined(all, warp.lanes[lane]->known);
      });
      for_each_lane(lanes, [&](u32 lane) {
        if (warp.lanes[lane]->known != all) set_knowledge(*warp.lanes[lane], all);
      });
    }
    if (mask == kWholeWarp) return void(warp.synced = stamp);
    // Each lane is now after the others, and after whatever any of them was after.
    warp.pairs.resize(32 * 32);
    u32 joined[32] = {};
    for_each_lane(lanes, [&](u32 lane) {
      for (u32 other = 0; other < 32; ++other)
        joined[other] = std::max(joined[other], warp.pairs[32 * lane + other]);
    });
    for_each_lane(mask, [&](u32 lane) { joined[lane] = stamp; });
    for_each_lane(lanes, [&](u32 lane) { memcpy(&warp.pairs[32 * lane], joined, sizeof joined); });
  }

  void publish(bool fenced) {
    u32 now = stamps_.size();
    for (u32 stamp : block->unsignalled) stamps_[stamp].signalled = now;
    block->unsignalled.clear();
    if (fenced) {
      for (u32 stamp : block->unfenced) stamps_[stamp].fenced = now;
      block->unfenced.clear();
    }
    block->has_news = false;
    take_stamp(*block);
  }

  void signal() {
    if (block->has_news) publish(false);
  }

  void acquire() { running->history.acquired = block->acquired_by_any = stamps_.size() - 1; }

  // Hands a barrier everything that is ordered before the running thread.
  void release(Gathering& gathering) {
    settle();
    block->cluster->has_clocks = true;
    gathering.absorb(running->known, block->known);
    Clock& clock = gathering.clock;
    clock.raise(kAcquired, std::max(running->history.acquired, block->acquired));
    clock.raise(agent(block->rank, kWholeBlock), block->barrier_stamp);
    const u32 first = running->id - running->lane();
    for (u32 id = first; id < std::min(first + 32, launch.threads); ++id)
      clock.raise(agent(block->rank, id), id == running->id ? advance() : time_of_lane(id % 32));
  }

  // Hands an mbarrier of `owner` the copies that have reported to it.
  void release_copies(Block& owner, MbarrierOrder& order) {
    block->cluster->has_clocks = true;
    order.gathering.clock.raise(agent(owner.rank, launch.threads + order.number), advance(owner));
  }

  void learn(Thread& thread, const Knowledge& news) {
    if (!news) return;
    set_knowledge(thread, joined(thread.known, news));
    thread.history.acquired = std::max(thread.history.acquired, news->time(kAcquired));
  }

  // A stamp later than every access of the block so far.
  u32 advance(Block& b = *block) {
    if (b.stamp_used) take_stamp(b);
    return b.stamp;
  }

  // Returns a store of this block to the word that has this stamp or a later one, if there is one.
  const Record* store_since(const Region& region, size_t word, u32 stamp) const {
    for (const Record& record : region.cells[word].records)
      if (record.writes && record.stamp >= first_ + stamp && stamp_of(record).block == block->id)
        return &record;
    return nullptr;
  }

  // Check one word's share of an access against the word's records, and then join them.
  OKSIM_INLINE void visit(Region& region, size_t word, Record mine) {
    if (!join_quickly(region, word, mine)) compare(region, word, mine, horizon_of(region));
  }

  // The running thread's access, as a record.
  OKSIM_INLINE Record record(u32 bytes, u32 site, bool writes, bool synchronizes) const {
    return {bytes, writes, synchronizes, false, running->id, site, first_ + block->stamp};
  }

  // A write that only an mbarrier of `owner` orders.
  Record record_of_copy(u32 site, Block& owner, const MbarrierOrder& order) const {
    owner.stamp_used = owner.keeps_horizon = true;
    return {0, true, false, true, order.number, site, first_ + owner.stamp};
  }

  // False unless the word has no past that matters, or this is one more of its many readers.
  OKSIM_INLINE bool join_quickly(Region& region, size_t word, Record mine) {
    u64 horizon = horizon_of(region);
    auto& [a, b, c] = region.cells[word].records;
    if (a.stamp < horizon) {
      if (b.stamp >= horizon || c.stamp >= horizon) return false;
      a = mine;
    } else {
      if (mine.writes || b.stamp < horizon || (a.writes | b.writes | c.writes)) return false;
      c = mine;
    }
    return true;
  }

  // Two threads that write the same value do no harm. A hook runs before its store, so the verdict
  // on such a pair waits until the thread's next write or pause.
  void settle() {
    if (checking && has_suspects()) settle_suspects();
  }
  bool has_suspects() const { return !suspects_.empty(); }
  void discard() { suspects_.clear(); }

 private:
  struct Stamp {
    u32 block, fenced = ~0u, signalled = ~0u;
  };
  struct Conflict {
    const Region* region;
    size_t word;
    Record earlier, mine;
  };
  struct Suspect {
    Conflict conflict;
    char before[4];
  };
  enum Order { kOrdered, kSignalled, kUnordered, kInAnotherStream };
  // A clock's first entry is what its threads have acquired. The agents of a block are numbered
  // from the whole block, through its threads, to its mbarriers.
  static constexpr u32 kAcquired = 0, kWholeBlock = -1;

  u64 first_ = 0;   // a record holds this plus the stamp, so that old launches need no clearing
  u64 oldest_ = 0;  // the first stamp of any launch that the host has not waited for
  std::deque<Stamp> stamps_;
  std::vector<Suspect> suspects_;

  void take_stamp(Block& b) {
    b.stamp = stamps_.size();
    b.stamp_used = false;
    stamps_.push_back({b.id});
    b.unfenced.push_back(b.stamp);
    b.unsignalled.push_back(b.stamp);
  }

  static size_t agent(u32 rank, u32 number) {
    return 1 + size_t(number + 1) * launch.cluster_size() + rank;
  }

  static void set_knowledge(Thread& thread, const Knowledge& known) {
    thread.known = known;
    thread.history.has_leftovers = true;
  }

  // The stamp up to which the running thread is after this lane of its warp.
  static u32 time_of_lane(u32 lane) {
    const Warp& warp = my_warp();
    return std::max(warp.synced, warp.pairs.empty() ? 0 : warp.pairs[32 * running->lane() + lane]);
  }

  bool is_in_clock(Record earlier) const {
    if (!block->cluster->has_clocks) return false;
    u32 time = earlier.stamp - first_;
    for (const Block& other : block->cluster->blocks) {
      if (other.id != stamp_of(earlier).block) continue;
      for (const Clock* clock : {running->known.get(), block->known.get()}) {
        if (!clock) continue;
        auto knows = [&](u32 number) { return time < clock->time(agent(other.rank, number)); };
        if (earlier.by_mbarrier ? knows(launch.threads + earlier.thread)
                                : knows(earlier.thread) || knows(kWholeBlock))
          return true;
      }
    }
    return false;
  }

  // Records older than this are ordered before everything to come.
  u64 horizon_of(const Region& region) const {
    if (region.space == Space::kShared) return first_ + block->horizon;
    return streams.may_overlap || region.is_watchable() ? oldest_ : first_stamp();
  }

  const Stamp& stamp_of(Record record) const { return stamps_[record.stamp - first_]; }

  Order order(Record earlier) const {
    if (earlier.stamp < first_stamp())
      return unfinished.maker_of(earlier, streams.before_current) ? kInAnotherStream : kOrdered;
    Order found = earlier.by_mbarrier ? kUnordered : order_without_clocks(earlier);
    return found != kOrdered && is_in_clock(earlier) ? kOrdered : found;
  }

  Order order_without_clocks(Record earlier) const {
    u32 time = earlier.stamp - first_,
        acquired = std::max(running->history.acquired, block->acquired);
    const Stamp& stamp = stamp_of(earlier);
    if (stamp.block != block->id)
      return stamp.fenced <= acquired      ? kOrdered
             : stamp.signalled <= acquired ? kSignalled
                                           : kUnordered;
    if (earlier.thread == running->id || time < block->barrier_stamp || stamp.signalled <= acquired)
      return kOrdered;
    if (earlier.thread / 32 != running->id / 32) return kUnordered;
    return time < time_of_lane(earlier.thread % 32) ? kOrdered : kUnordered;
  }

  __attribute__((noinline)) void compare(Region& region, size_t word, Record mine, u64 horizon) {
    Record* records = region.cells[word].records;
    bool updates = sites.slots[mine.site].access >= Access::kAtomic;
    int free_slot = -1, kept_read = -1;
    for (int slot = 2; slot >= 0; --slot) {
      Record earlier = records[slot];
      if (earlier.stamp >= horizon) {
        Order found = order(earlier);
        if (found != kOrdered && (earlier.bytes & mine.bytes) && (earlier.writes || mine.writes))
          judge({&region, word, earlier, mine}, found);
        // Whatever would race with the earlier access would race with this one too.
        bool stands_for = found == kOrdered ? mine.writes >= earlier.writes &&
                                                  mine.synchronizes <= earlier.synchronizes
                                            : updates && earlier.synchronizes;
        if (!stands_for || (earlier.bytes & ~mine.bytes)) {
          if (!earlier.writes && kept_read < 0) kept_read = slot;
          continue;
        }
      }
      records[slot] = {};
      free_slot = slot;
    }
    // In a full cell a read gives way first. Forgetting can hide a race but never invents one.
    records[free_slot >= 0 ? free_slot : kept_read >= 0 ? kept_read : 2] = mine;
  }

  bool same_block(const Conflict& c) const { return stamp_of(c.earlier).block == block->id; }
  bool same_warp(const Conflict& c) const {
    return same_block(c) && c.earlier.thread / 32 == c.mine.thread / 32;
  }

  void judge(const Conflict& c, Order found) {
    if (found == kInAnotherStream) return tell_of_other_stream(c);
    if (c.earlier.by_mbarrier || c.mine.by_mbarrier) return tell_of_copy(c);
    Access theirs = sites.slots[c.earlier.site].access, mine = sites.slots[c.mine.site].access;
    bool any_volatile = theirs == Access::kVolatile || mine == Access::kVolatile;
    bool both_synchronize = c.earlier.synchronizes && c.mine.synchronizes;
    if (both_synchronize && !(theirs == mine && any_volatile && c.region->space == Space::kShared))
      return;
    // A compare-and-swap loop begins with a plain read, and copes with a stale one.
    if (theirs == Access::kCompareAndSwap && !c.mine.writes) return;
    if (mine == Access::kCompareAndSwap && !c.earlier.writes) return;

    if (any_volatile && same_warp(c)) {
      tell(c, kWarning, "",
           "this relies on a warp running in step, which no GPU since Volta promises; use "
           "__syncwarp() or shuffles");
    } else if (both_synchronize) {
      tell(c, kWarning, "",
           "volatile does not order threads; unless this is a flag that one waits for, add "
           "__syncthreads()");
    } else if (found == kSignalled) {
      tell(c, kWarning, ", with an atomic or a flag between them but no fence",
           "call __threadfence() before setting the flag or releasing the lock");
    } else if (c.earlier.writes && c.mine.writes && theirs == Access::kPlain &&
               mine == Access::kPlain) {
      suspects_.push_back({c, {}});
      memcpy(suspects_.back().before, address_of(c), size_of(c));
    } else {
      tell_race(c);
    }
  }

  static char* address_of(const Conflict& c) {
    return reinterpret_cast<char*>(c.region->start + 4 * c.word +
                                   __builtin_ctz(c.earlier.bytes & c.mine.bytes));
  }
  static size_t size_of(const Conflict& c) {
    return __builtin_popcount(c.earlier.bytes & c.mine.bytes);
  }

  OKSIM_COLD void settle_suspects() {
    for (const auto& [conflict, before] : suspects_) {
      if (memcmp(before, address_of(conflict), size_of(conflict))) {
        tell_race(conflict);
      } else {
        tell(conflict, kWarning, ", and both write the same value",
             "harmless while the values agree; let one thread write it");
      }
    }
    suspects_.clear();
  }

  void tell_race(const Conflict& c) {
    tell(c, kError, ", and nothing orders the two",
         !same_block(c) ? "blocks run in any order: use atomics, give each block its own output, "
                          "or launch twice"
         : same_warp(c) ? "put __syncthreads() between them (__syncwarp() if only one warp is "
                          "involved), or use atomics"
                        : "put __syncthreads() between them, or use atomics");
  }

  OKSIM_COLD void tell_of_other_stream(const Conflict& c) {
    Finding finding{"race", kError, sites.slots[c.mine.site].address,
                    sites.slots[c.earlier.site].address};
    if ((c.earlier.synchronizes && c.mine.synchronizes) || !report.is_new(finding)) return;
    const Operation& other = *unfinished.maker_of(c.earlier, streams.before_current);
    report.add(finding, deed(c) + in_another_stream(other, c.earlier.writes), kOrderStreams);
  }

  OKSIM_COLD void tell_of_copy(const Conflict& c) {
    if (!c.earlier.by_mbarrier)
      return tell(c, kError, ", and nothing orders the two",
                  "before refilling a buffer, wait until every thread has finished with it");
    Finding finding{"missing-sync", kError, sites.slots[c.mine.site].address,
                    sites.slots[c.earlier.site].address};
    if (!report.is_new(finding)) return;
    report.add(finding, deed(c) + " that the copy at {other} may still be writing",
               "first wait for the copy's mbarrier, and check its parity and the bytes it expects");
  }

  static std::string deed(const Conflict& c) {
    return who() + (c.mine.writes ? " writes " : " reads ") +
           place(uintptr_t(address_of(c)), size_of(c), *c.region);
  }

  void tell(const Conflict& c, Severity severity, const char* remark, const char* hint) {
    Finding finding{"race", severity, sites.slots[c.mine.site].address,
                    sites.slots[c.earlier.site].address};
    if (!report.is_new(finding)) return;
    report.add(finding,
               deed(c) + " that " + thread_name(c.earlier.thread, stamp_of(c.earlier).block) +
                   (c.earlier.writes ? " wrote" : " read") + " at {other}" + remark,
               hint);
  }
};

inline Races races;

}  // namespace oksim
