// The skeleton of a persistent, warp-specialized GEMM. It owns the roles and the pipeline, and is
// given the three things in which such kernels differ.
//
//   Scheduler   for_each_tile(f) calls f on this block's tiles, each with a range [k_begin, k_end)
//   Mainloop    what a Stage holds, how the producer loads it, and how a consumer multiplies it
//   Epilogue    what becomes of the accumulator, and the Shared memory that this needs. It may
//               begin() before a tile's mainloop, take() the result after it, and advance() its
//               stores while the tensor cores work on the next tile.
#pragma once
#include "sm90/pipeline.cuh"
#include "sm90/product.cuh"

#include "ptx/dependent_launch.cuh"
#include "shared_memory.cuh"

namespace ok {

constexpr int kStageDepth = 64;  // steps of k in one stage

// The block has Mainloop::kConsumers warpgroups of 64 rows each, and then the producer's. Beside
// a single consumer, a warp is enough for the producer.
template <u32 kSharedBytes, class Scheduler, class Mainloop, class Epilogue>
OK_INLINE void warp_specialized_gemm(const Scheduler& scheduler, const Mainloop& mainloop,
                                     Epilogue epilogue) {
  constexpr int kConsumers = Mainloop::kConsumers, kStages = Mainloop::kStages;
  constexpr int kCluster = Mainloop::kCluster;
  static_assert(kConsumers == 1 || kConsumers == 2, "the registers are divided for one or two");
  static_assert(kStages >= 2, "loads and products need a stage each to overlap");
  struct Shared {
    typename Mainloop::Stage stages[kStages];
    typename Epilogue::Shared output;
    Pipeline<kStages, kCluster> pipeline;
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();
  int warp = uniform_warp_index(), group = warp / 4;

  // Set up. None of this touches global memory, so it overlaps the previous kernel.
  if (threadIdx.x == kWarp) mainloop.prefetch();
  if (threadIdx.x == 2 * kWarp) epilogue.prefetch();
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, 4 * kConsumers);
    fence_mbarrier_init();
  }
  sync_cluster<kCluster>();
  wait_for_previous_grid();
  launch_dependents();

  if (group == kConsumers) {
    // Producer: one thread keeps every empty stage loading. Everything waits for its first load, so
    // its code should come first in a cold instruction cache. With an `else` it would come last.
    if constexpr (kConsumers > 1) decrease_registers<40>();
    if (warp == 4 * kConsumers && elect_one()) {
      PipelineState<kStages> state;
      scheduler.for_each_tile([&](const auto& tile) {
        auto load = mainloop.loader(tile);
#pragma unroll 1
        for (auto k = tile.k_begin; k < tile.k_end; k += kStageDepth, state.advance())
          load(shared.stages[state.stage], shared.pipeline.producer_acquire(state), k);
      });
    }
    __syncwarp();
  }
  if (group < kConsumers) {
    // Consumers: multiply the stages as they arrive, then store the tile.
    if constexpr (kConsumers > 1) increase_registers<232>();
    // Unless this is set before the first wgmma, CUDA 12.6 to 12.8 wait after every instruction.
    Accumulator<16, Mainloop::kWidth> accumulator;
    fence_operands(accumulator);
    PipelineState<kStages> state;
    scheduler.for_each_tile([&](const auto& tile) {
      epilogue.begin(tile, group);
      mainloop.multiply(accumulator, tile, group, shared.stages, shared.pipeline, state,
                        [&] { epilogue.advance(group, shared.output); });
      epilogue.take(accumulator, tile, group, shared.output);
    });
    epilogue.finish(group, shared.output);
  }
  // A block may not leave while the other one still signals its mbarriers.
  if constexpr (kCluster > 1) sync_cluster<kCluster>();
}

}  // namespace ok
