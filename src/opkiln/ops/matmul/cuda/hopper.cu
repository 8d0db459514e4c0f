// 16-bit products on sm_90 at the tensor cores' limit. It adds three things to wgmma.cu.
//
// Warp specialization: one producer thread only issues TMA loads, and the consumer warpgroups only
// multiply, so the tensor cores never wait at a block-wide barrier. Persistence: a block stays for
// many tiles, so one tile is stored while the next is loaded and multiplied. Clusters: two blocks
// work one above the other, and each loads half of b for both by multicast.
//
// The roles and the pipeline are in sm90/gemm.cuh. This file is the mainloop.
#include "epilogues.cuh"
#include "hopper_operand.cuh"
#include "tile_scheduler.cuh"

namespace ok {

// A tile is 64 kGroups rows by kTileWidth columns. Widths such as 144 let the planner pick a number
// of tiles that keeps every SM busy in the last wave. b arrives in boxes of kBoxRows rows.
template <int kGroups, int kTileWidth, int kNumStages, int kClusterSize, int kBoxRows,
          bool kAKMajor, bool kBKMajor, class P>
struct Mainloop {
  using T = typename P::Stored;
  using Index = typename P::Index;
  static constexpr int kConsumers = kGroups, kWidth = kTileWidth;
  static constexpr int kStages = kNumStages, kCluster = kClusterSize;

  // A K-major b is one Box with a row for each column of the tile. An MN-major b is a 64 x 64 Box
  // for every 64 columns.
  struct Stage {
    Box<T, 64> a[kConsumers];
    If<kBKMajor, SharedTile<T, kWidth, 64>, SharedTile<T, 64, ceil_div(kWidth, 64) * 64>> b;
  };
  using A = TmaOperand<64, 64, kAKMajor, 1, Index>;
  using B = TmaOperand<kWidth, kBoxRows, kBKMajor, kCluster, Index>;

  const P& p;
  const A& a;
  const B& b;

  OK_INLINE void prefetch() const {
    a.prefetch();
    b.prefetch();
  }

  // Producer: returns the function that starts the loads of one stage.
  template <class Tile>
  OK_INLINE auto loader(const Tile& tile) const {
    auto offsets = p.batch.offsets(tile.matrix);
    int a_matrix = a.whole.matrix_at(offsets[1]), b_matrix = b.whole.matrix_at(offsets[2]);
    Array<int, kGroups> tops, rows;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {  // A warpgroup past the end takes the last rows again.
      tops[i] = smaller<int>(tile.row + 64 * i, (p.m - 1) & ~63);
      rows[i] = smaller<int>(p.m - tops[i], 64);
    }
    int columns = smaller<int>(p.n - tile.column, kWidth);
    return [&, a_matrix, b_matrix, tops, rows, columns](Stage& stage, Mbarrier& full, int k) {
      auto load = [&](int depth) {
        u32 bytes = B::bytes(columns, depth);
#pragma unroll
        for (int i = 0; i < kGroups; ++i) bytes += A::bytes(rows[i], depth);
        full.arrive_and_expect(bytes);
#pragma unroll
        for (int i = 0; i < kGroups; ++i)
          a.load(&stage.a[i], full, tops[i], k, a_matrix, rows[i], depth);
        b.load(&stage.b, full, tile.column, k, b_matrix, columns, depth);
      };
      // Only for an MN-major operand does the depth matter. A constant keeps the usual step short.
      int left = tile.k_end - k;
      (kAKMajor && kBKMajor) || left >= kStageDepth ? load(kStageDepth) : load((left + 15) & ~15);
    };
  }

  // Consumer: one stage's products are always in flight while the next one is waited for.
  template <class Tile, class Meanwhile>
  OK_INLINE void multiply(Accumulator<16, kWidth>& c, const Tile& tile, int group, Stage* stages,
                          Pipeline<kStages, kCluster>& pipeline, PipelineState<kStages>& state,
                          Meanwhile meanwhile) const {
    int previous = 0;
    Index k = tile.k_begin;
    auto next_stage = [&] {
      if (k > tile.k_begin) pipeline.consumer_release(previous);
      previous = state.stage;
      state.advance();
    };
    for (; tile.k_end - k > kStageDepth - 16; k += kStageDepth) {
      pipeline.consumer_wait(state);
      const Stage& stage = stages[state.stage];
      start_gemm_ss<kStageDepth, kAKMajor, kBKMajor>(c, stage.a[group], 0, stage.b,
                                                     k > tile.k_begin);
      wgmma_wait<1>();  // The products of the previous stage have ended.
      next_stage();
      meanwhile();
    }

    // The last stage may be filled only in part.
    if (k < tile.k_end) {
      pipeline.consumer_wait(state);
      const Stage& stage = stages[state.stage];
#pragma unroll 1
      for (int step = 0; k + 16 * step < tile.k_end; ++step) {
        wgmma_fence();
        wgmma_ss<T, kWidth, kAKMajor, kBKMajor>(
            c.at[0][0], stage.a[group].template descriptor<kAKMajor>(step),
            stage.b.boxes[0].template descriptor<kBKMajor>(step), k + step > tile.k_begin);
        wgmma_commit();
        wgmma_wait<1>();
      }
      next_stage();
    }
    wgmma_wait<0>();
    fence_operands(c);
    pipeline.consumer_release(previous);
  }
};

template <
    u32 kSharedBytes, int kGroups, int kWidth, int kStages, int kCluster, int kBoxRows,
    bool kAKMajor, bool kBKMajor, Output kOutput, bool kDefers, class P,
    class Loop = Mainloop<kGroups, kWidth, kStages, kCluster, kBoxRows, kAKMajor, kBKMajor, P>>
__global__ void __launch_bounds__(kWarpgroup*(kGroups + 1), 1)
    matmul_hopper(const __grid_constant__ TmaTensor<typename P::Index> c,
                  const __grid_constant__ typename Loop::A a,
                  const __grid_constant__ typename Loop::B b, const __grid_constant__ P p,
                  Schedule schedule) {
  constexpr bool kTogether = kOutput == Output::kClusterSum;
  TileScheduler<64 * kGroups, kWidth, kCluster, kTogether, P> scheduler{p, schedule};
  auto run = [&](auto epilogue) {
    warp_specialized_gemm<kSharedBytes>(scheduler, Loop{p, a, b}, epilogue);
  };
  if constexpr (kOutput == Output::kPartialSums) {
    run(FloatEpilogue<kGroups, kWidth, P>{p});
  } else if constexpr (kTogether) {
    ClusterSumEpilogue<kGroups, kWidth, P>{p, u32(schedule.inner.value)}.announce_and_run(run);
  } else {
    run(RoundingEpilogue<kGroups, kWidth, kOutput, kDefers, P>{p, c});
  }
}

}  // namespace ok
