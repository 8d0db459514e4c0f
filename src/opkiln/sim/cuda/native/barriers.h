// Barriers for some of a block's threads, or for several blocks: named barriers and the cluster's.
#pragma once
#include "warps.h"

namespace oksim {

// Each warpgroup has one more named barrier, at which its wgmma's end.
inline u32 barrier_of_warpgroup() { return kNamedBarriers + running->id / 128; }

inline std::string describe_named_barrier(const Sleeper& sleeper) {
  u32 number = sleeper.barrier, arrived = sleeper.block->named_barriers[number].arrived;
  return number < kNamedBarriers
             ? format(" waits at named barrier %u, at which only %u threads arrive", number,
                      arrived)
             : " waits for a wgmma, and the other warps of its warpgroup do not";
}

// A warp arrives as one, and counts as 32 threads. Returns how many threads voted.
inline u32 named_barrier(u32 number, u32 threads, bool waits, bool vote, uintptr_t site) {
  u32 votes = exchange(kWholeWarp, vote, u32(Reduction::kAdd), site, fold_lanes);
  NamedBarrier& barrier = block->named_barriers[number];
  if (running->lane() == u32(__builtin_ctz(my_warp().live))) {
    constexpr u64 kNamed = u64(1) << 62;  // No mbarrier's key has this bit.
    u64 key = kNamed | u64(block->rank) << 32 | number;
    if (checking) races.release(barrier.gathering);
    barrier.votes += votes;
    if ((barrier.arrived += 32) >= threads) {
      Knowledge news = checking ? barrier.gathering.result() : nullptr;
      barrier = {0, 0, barrier.votes};
      open_for_sleepers(key, news);
      if (waits) races.learn(*running, news);
    } else if (waits) {
      sleep_at(key, describe_named_barrier, site);
    }
  }
  if (!waits) return 0;
  join_warp(kWholeWarp, nothing_to_combine, nullptr, site);
  return barrier.last_votes;
}

// With `releases`, this thread's earlier accesses are ordered before those after the barrier.
inline void arrive_at_cluster(bool releases) {
  Cluster& cluster = *block->cluster;
  if (checking && releases) races.release(cluster.barrier.gathering);
  running->history.cluster_arrivals = cluster.barrier.phase + 1;
  ++cluster.barrier.arrived;
  open_cluster_barrier_if_full();
}

inline void wait_for_cluster(uintptr_t site) {
  Cluster& cluster = *block->cluster;
  if (running->history.cluster_arrivals > cluster.barrier.phase) {
    auto describe = [](const Sleeper& sleeper) {
      const Cluster& cluster = *sleeper.block->cluster;
      return format(" waits at the cluster's barrier, at which only %u of %u threads arrive",
                    cluster.barrier.arrived, cluster.live);
    };
    sleep_at(kClusterBarrier, describe, site);
  }
  if (!checking) return;
  races.learn(*running, cluster.barrier.completed);
  races.acquire();  // A relaxed arrival may have followed a fence.
}

}  // namespace oksim
