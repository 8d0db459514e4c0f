// Counts what the warps of a launch do: instructions, requests, sectors and bank conflicts.
//
// Threads run one after another, so a warp's work has to be rebuilt: the nth time that each lane
// reaches a place within a turn counts as one instruction. That is exact for convergent code and
// an estimate inside divergent loops.
#pragma once
#include <deque>
#include <unordered_map>

#include "caches.h"
#include "sites.h"
#include "tallies.h"
#include "timeline.h"

namespace oksim {

// Whether the running block is counted. Only checked blocks can be.
inline OKSIM_PER_WORKER bool counting;

// What one basic block costs a thread. instructions.py writes this behind each call of the hook.
struct Weight {
  u32 floats : 12, doubles : 8, others : 12;
};

class Counters {
 public:
  void begin_launch(uintptr_t code, const std::string& frames, size_t resident) {
    const u64 blocks = volume(builtin::gridDim);
    const size_t shared_bytes = launch.static_shared + launch.dynamic_shared;
    const Card& card = *launch.card;
    const Geometry geometry{double(blocks), std::ceil(launch.threads / 32.0),
                            double(std::max<size_t>(resident / card.processors, 1))};
    Series*& known = index_[{code, blocks, launch.threads, shared_bytes}];
    if (!known)
      known = &all_.emplace_back(
          Series{launch.call.name, frames, shared_bytes, geometry, launch.threads});
    series_ = known;
    repeats_ = options.count == Counting::kForEvents && series_->requests > kMostRequestsForEvents;
    caches_.begin_launch(geometry, card.processors, card.shared_kib_per_processor, shared_bytes,
                         card.l2_mib);
    counted_blocks_ = 0, busiest_ = average_ = barriers_ = 0;
  }

  // Events need only eight runs of eight blocks, from all over the grid.
  bool takes(u64 block_id) {
    const u64 run = std::max<u64>(series_->geometry.blocks / 8, 1);
    const bool is_taken =
        options.count != Counting::kForEvents || (!repeats_ && block_id % run < 8);
    counted_blocks_ += is_taken;
    return is_taken;
  }

  // A survey runs only as many blocks as an estimate needs.
  bool has_seen_enough() const {
    return options.count == Counting::kSurvey &&
           (counted_blocks_ >= 256 || series_->requests > kMostRequestsForEvents / 4);
  }

  // Whether the running thread is so far ahead of its warp that it should give way, to save memory.
  bool is_crowded() {
    if (crowded_ != running) return false;
    crowded_ = nullptr;
    return true;
  }

  void add(const Site& site, uintptr_t address, size_t size) {
    const Region& region = *site.region;
    const bool is_shared = region.space == Space::kShared;
    Place& place = place_at(site.address * 8 + 4 + site.writes * 2 + is_shared);
    std::vector<u32>& own = place.requests[running->id / 32];
    const u32 nth = place.executions[running->id]++, step = steps_[running->id]++;
    if (nth == own.size()) {
      own.push_back(pending_.size());
      const Spot spot{site.address, site.writes, site.access >= Access::kAtomic, is_shared};
      pending_.push_back({spot, &region, running->id / 32});
      order_.push_back({step, own.back()});
    }
    WarpRequest& request = pending_[own[nth]].request;
    request.lanes |= 1u << running->lane();
    request.addresses[running->lane()] = is_shared ? address - region.start : address;
    request.size = size;
    if (nth >= 1023) crowded_ = running;
  }

  void add_basic_block(uintptr_t address, Weight weight) {
    Place& place = place_at(address * 8);
    place.weight = weight;
    ++place.executions[running->id];
  }

  // One lane's call of a tensor-core instruction, with the multiply-adds of its whole warp.
  void add_product(uintptr_t site, double products, int bits) {
    if (running->lane() == 0) tally({site}).running.tensor_products += products * bits / 16;
  }

  // A run of global memory that a bulk copy moves.
  void add_bulk(uintptr_t site, uintptr_t address, size_t size, bool writes) {
    Effort& effort = tally({site}).running;
    for (uintptr_t at = address, end = address + size; at < end; at = (at | 31) + 1) {
      // TMA comes here with half a sector at a time.
      if (std::exchange(last_bulk_sector_, at / 32) != at / 32)
        caches_.touch(block->id, block->misses, at / 32, ~0u, writes, effort);
    }
    const Region& region = *sites.slots[sites.number(site, writes, Access::kPlain)].region;
    allocations_[{region.start, writes}] = region.size;
  }

  void end_turn() {
    double loads[kMostThreads / 32] = {};  // of each warp, in instructions
    // Warps advance side by side on a GPU, and the caches have to see that order.
    std::sort(order_.begin(), order_.end());
    u32 overlapping = 0;  // These warps have a load under way.
    for (auto [step, index] : order_) {
      const Pending& each = pending_[index];
      count_request(each, overlapping);
      loads[each.warp] += kInstructionsForAccess;
    }
    const u32 warps = series_->geometry.warps;
    for (Place* place : reached_) {
      if (place->key % 8 == 0) count_instructions(*place, loads);
      std::fill_n(place->executions, launch.threads, 0);
      for (u32 warp = 0; warp < warps; ++warp) place->requests[warp].clear();
      place->is_reached = false;
    }
    busiest_ += *std::max_element(loads, loads + warps);
    for (u32 warp = 0; warp < warps; ++warp) average_ += loads[warp] / warps;
    barriers_ += block->live > 0;
    series_->requests += pending_.size();
    std::fill_n(steps_, launch.threads, 0);
    pending_.clear(), order_.clear(), reached_.clear();
    crowded_ = nullptr;
  }

  // Scales the counted blocks up to the whole grid, and advances the clock.
  void end_launch() {
    Series& series = *series_;
    if (counted_blocks_) {
      const double scale = series.geometry.blocks / counted_blocks_;
      for (auto& [address, queue] : queues_) {
        const double updates = queue.updates * (queue.is_common ? 1 : 1 / scale);
        queue.effort->queued_atomics = std::max(queue.effort->queued_atomics, updates);
      }
      Effort whole{};
      double longest_queue = 0;
      for (auto& [spot, tally] : series.tallies) {
        whole.add(tally.running, scale);
        longest_queue = std::max(longest_queue, scale * tally.running.queued_atomics);
      }
      // Blocks that were not counted may share their data, so the allocations set a limit.
      double most = scale * caches_.refetched;
      for (auto& [key, size] : allocations_) most += size / 32.0;
      const double kept = scale > 1 && whole.dram_sectors > most ? most / whole.dram_sectors : 1;
      auto limit = [&](Effort& effort) {
        effort.dram_sectors *= kept, effort.dram_bytes_used *= kept, effort.dram_waits *= kept;
      };
      for (auto& [spot, tally] : series.tallies)
        limit(tally.running), tally.ended.add(std::exchange(tally.running, {}), scale);
      limit(whole);
      whole.queued_atomics = longest_queue, whole.barriers = scale * barriers_;
      Geometry geometry = series.geometry;
      geometry.imbalance = average_ ? busiest_ / average_ : 1;
      timeline.add_launch(whole, geometry);
      series.effort.add(whole), series.geometry.imbalance += geometry.imbalance;
      series.launches += 1;
    } else if (series.launches) {
      Effort mean{};
      mean.add(series.effort, 1.0 / series.launches);
      timeline.add_launch(mean, series.mean_geometry());
    }
    queues_.clear(), allocations_.clear();
  }

  void write() {
    if (options.count != Counting::kForEvents)
      for (const Series& series : all_) series.write();
    all_.clear(), index_.clear(), places_.clear();
    std::fill_n(recent_, kRecent, nullptr);
  }

 private:
  // After this many, events take a launch to be like the earlier ones of its series.
  static constexpr u64 kMostRequestsForEvents = 1 << 19;
  static constexpr size_t kRecent = 1024, kMostQueues = 1 << 18, kInstructionsForAccess = 8;

  // What has happened at one instruction in this turn.
  struct Place {
    u64 key;
    bool is_reached;
    Weight weight;
    u32 executions[kMostThreads];
    std::vector<u32> requests[kMostThreads / 32];
  };
  struct Pending {
    Spot spot;
    const Region* region;
    u32 warp;
    WarpRequest request;
  };
  // The atomic updates of one address.
  struct Queue {
    u32 updates, block;
    bool is_common;  // to several blocks
    Effort* effort;
  };

  std::deque<Series> all_;
  std::map<std::tuple<uintptr_t, u64, u32, size_t>, Series*> index_;
  std::unordered_map<u64, Place> places_;
  Place* recent_[kRecent] = {};

  // These belong to the launch.
  Series* series_ = nullptr;
  Caches caches_;
  bool repeats_ = false;
  u64 counted_blocks_ = 0, last_bulk_sector_ = 0;
  double busiest_, average_, barriers_;
  std::unordered_map<uintptr_t, Queue> queues_;
  std::map<std::pair<uintptr_t, bool>, size_t> allocations_;

  // These belong to the turn.
  std::vector<Place*> reached_;
  std::vector<Pending> pending_;
  std::vector<std::pair<u32, u32>> order_;
  u32 steps_[kMostThreads] = {};
  Thread* crowded_ = nullptr;

  Tally& tally(const Spot& spot) { return series_->tallies[spot]; }

  Place& place_at(u64 key) {
    Place*& place = recent_[(key ^ key >> 3) % kRecent];
    if (!place || place->key != key) (place = &places_[key])->key = key;
    if (!std::exchange(place->is_reached, true)) reached_.push_back(place);
    return *place;
  }

  // A warp runs a basic block as often as its busiest lane does.
  void count_instructions(const Place& place, double* loads) {
    const Weight w = place.weight;
    u64 issued = 0, lanes = 0, most = 0;
    for (u32 first = 0; first < launch.threads; first += 32) {
      u32 busiest = 0;
      for (u32 id = first; id < first + 32; ++id)
        busiest = std::max(busiest, place.executions[id]), lanes += place.executions[id];
      issued += busiest, most = std::max<u64>(most, busiest);
      loads[first / 32] += double(busiest) * (w.floats + w.doubles + w.others);
    }
    Effort& effort = tally({place.key / 8}).running;
    effort.float_instructions += issued * w.floats;
    effort.double_instructions += issued * w.doubles;
    effort.other_instructions += issued * w.others;
    effort.divergent_instructions +=
        (issued - std::max((lanes + 31) / 32, most)) * (w.floats + w.doubles + w.others);
  }

  void count_request(const Pending& pending, u32& overlapping) {
    const WarpRequest& request = pending.request;
    Spot spot = pending.spot;
    spot.width = request.width();
    Tally& own = tally(spot);
    for (size_t offset = 0; offset < request.size; offset += spot.width) {
      own.requests += 1;
      own.bytes += __builtin_popcount(request.lanes) * spot.width;
      const int waste = spot.is_shared ? count_shared(spot, request, offset, own)
                                       : count_global(spot, pending, offset, own, overlapping);
      if (waste <= own.waste) continue;
      own.waste = waste, own.example = request, own.variable = pending.region->name;
      if (!spot.is_shared)
        for (uintptr_t& address : own.example.addresses) address -= pending.region->start & ~31;
    }
  }

  static int count_shared(const Spot& spot, const WarpRequest& request, size_t offset, Tally& own) {
    const u32 conflicts = request.conflicts(offset, spot.width);
    const u32 repeats = spot.is_atomic ? request.most_alike() - 1 : 0;
    own.conflicts += conflicts;
    own.running.shared_requests += 1;
    own.running.shared_passes += std::max<size_t>(spot.width / 4, 1);
    own.running.conflict_passes += conflicts;
    own.running.repeated_passes += repeats;
    return conflicts + repeats;
  }

  int count_global(const Spot& spot, const Pending& pending, size_t offset, Tally& own,
                   u32& overlapping) {
    const WarpRequest& request = pending.request;
    Effort& effort = own.running;
    WarpRequest::Sector sectors[32];
    const u32 count = request.sectors(offset, spot.width, sectors), warp = 1u << pending.warp;
    u32 bytes = 0;
    Caches::Level level = Caches::kL1;
    for (u32 i = 0; i < count; ++i) {
      auto [number, touched] = sectors[i];
      bytes += __builtin_popcount(touched);
      effort.lines += !i || number / 4 != sectors[i - 1].number / 4;
      level = std::max(
          level, caches_.touch(block->id, block->misses, number, touched, spot.writes, effort));
    }
    const u32 needed = request.is_in_lane_order(spot.width) ? count : (bytes + 31) / 32;
    own.sectors += count;
    effort.requests += 1, effort.sectors += count, effort.needed_sectors += needed;
    allocations_[{pending.region->start, spot.writes}] = pending.region->size;

    // A compiler may not move a load above a store, so the first miss after one waits in full.
    if (spot.writes) {
      overlapping &= ~warp;
    } else if (level != Caches::kL1) {
      effort.l2_waits += 1, effort.dram_waits += level == Caches::kDram;
      effort.round_trips += !(overlapping & warp);
      overlapping |= warp;
    }
    if (spot.is_atomic) effort.atomics += count, count_updates(request, effort);
    return count - needed;
  }

  void count_updates(const WarpRequest& request, Effort& effort) {
    for_each_lane(request.lanes, [&](u32 lane) {
      const uintptr_t address = request.addresses[lane];
      if (queues_.size() >= kMostQueues && !queues_.count(address)) return;
      Queue& queue =
          queues_.try_emplace(address, Queue{0, block->id, false, &effort}).first->second;
      queue.updates += 1, queue.is_common |= queue.block != block->id;
    });
  }
};

inline Counters& counters = *new Counters;

// -fsanitize-coverage=trace-pc calls this at the start of each basic block. The weight is the
// operand of the x86 no-op that follows the call. Other processors get one weight for all blocks.
OKSIM_EXPORT void __sanitizer_cov_trace_pc() {
  if (!counting || !running) return;
  Weight weight{2, 0, 6};
#ifdef __x86_64__
  memcpy(&weight, reinterpret_cast<const char*>(OKSIM_CALLER) + 3, sizeof weight);
#endif
  counters.add_basic_block(OKSIM_CALLER, weight);
}

}  // namespace oksim
