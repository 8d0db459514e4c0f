// A pipeline is a circular queue of stages in shared memory. Producers fill a stage, and consumer
// warps read it. Each stage has two mbarriers: one says that it is full, and one that it is empty.
#pragma once
#include "collective.cuh"
#include "ptx/sm90.cuh"

namespace ok {

// A thread's position in the queue, and the parity of its lap.
template <int kStages>
struct PipelineState {
  int stage = 0;
  u32 phase = 0;

  OK_INLINE void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// With kCluster > 1, every block's producer writes to all blocks, so it waits for all consumers.
template <int kStages, int kCluster = 1>
struct Pipeline {
  using State = PipelineState<kStages>;
  Mbarrier full[kStages], empty[kStages];

  // One thread calls this. `producers` counts threads, and `consumers` the warps of one block.
  OK_INLINE void init(u32 producers, u32 consumers) {
    for (Mbarrier& barrier : full) barrier.init(producers);
    for (Mbarrier& barrier : empty) barrier.init(consumers * kCluster);
  }

  // Waits until the stage is empty, and returns the mbarrier that its loads must report to.
  OK_INLINE Mbarrier& producer_acquire(State at) {
    empty[at.stage].wait(at.phase ^ 1);
    return full[at.stage];
  }

  OK_INLINE void consumer_wait(State at) { full[at.stage].wait(at.phase); }

  // One lane arrives for its whole warp. So every lane must have finished with the stage, as it has
  // after a wgmma_wait.
  OK_INLINE void consumer_release(int stage) {
    u32 lane = threadIdx.x % kWarp;
    if constexpr (kCluster == 1) {
      if (lane == 0) empty[stage].arrive();
    } else {
      if (lane < kCluster) empty[stage].arrive_in_block(lane);
    }
  }

  // This form also serves a warp that has read the stage by ordinary loads. compute-sanitizer's
  // racecheck does not follow its __syncwarp, and reports a hazard in attention's gradient. Letting
  // every lane arrive silences that, but costs 30% there.
  OK_INLINE void consumer_release_and_advance(State& at) {
    __syncwarp();
    consumer_release(at.stage);
    at.advance();
  }
};

// Synchronizes the block, and then its cluster.
template <int kCluster>
OK_INLINE void sync_cluster() {
  __syncthreads();
  if constexpr (kCluster > 1) {
    cluster_arrive();
    cluster_wait();
  }
}

// The shuffle tells the compiler that the whole warp has the same index, so roles do not diverge.
OK_INLINE int uniform_warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / kWarp, 0); }

}  // namespace ok
