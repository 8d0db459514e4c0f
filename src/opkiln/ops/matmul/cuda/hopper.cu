// 16-bit products on sm_90 at the tensor cores' limit. It adds three things to wgmma.cu.
//
// Warp specialization: one producer thread only issues TMA loads, and the consumer warpgroups only
// multiply, so the tensor cores never wait at a block-wide barrier. Persistence: a block stays for
// many tiles, so one tile is stored while the next is loaded and multiplied. Clusters: two blocks
// work one above the other, and each loads half of b for both by multicast.
//
// The roles and the pipeline are in sm90/gemm.cuh. This file is the mainloop.
#include "epilogues.cuh"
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
  static constexpr int kOwnRowsOfB = sizeof(Stage::b) / kSwizzleBytes / kCluster;
  static_assert(kOwnRowsOfB % kBoxRows == 0, "each block of a cluster loads whole boxes of b");

  const P& p;
  const TmaTensor<Index>&a, &b;
  u32 rows_of_a;  // in a box; fewer than 64 if a has fewer

  OK_INLINE void prefetch() const {
    a.map.prefetch();
    b.map.prefetch();
  }

  // Producer: returns the function that starts the loads of one stage.
  template <class Tile>
  OK_INLINE auto loader(const Tile& tile) const {
    auto offsets = p.batch.offsets(tile.matrix);
    int a_matrix = a.matrix_at(offsets[1]), b_matrix = b.matrix_at(offsets[2]);
    return [&, a_matrix, b_matrix](Stage& stage, Mbarrier& full, int k) {
      full.arrive_and_expect(kConsumers * rows_of_a * kSwizzleBytes + sizeof(stage.b));
#pragma unroll
      for (int i = 0; i < kConsumers; ++i)
        stage.a[i].template load<kAKMajor>(a.map, full, tile.row + 64 * i, k, a_matrix);
#pragma unroll(kBoxRows == 32 ? 1 : 4)  // More would overflow the producer's 40 registers.
      for (int own = 0; own < kOwnRowsOfB; own += kBoxRows) {
        int row = blockIdx.x % kCluster * kOwnRowsOfB + own;
        int x = kBKMajor ? k : tile.column + row / 64 * 64;
        int y = kBKMajor ? tile.column + row : k + row % 64;
        T* to = reinterpret_cast<T*>(&stage.b) + 64 * row;
        b.map.template load<kCluster>(to, full, x, y, b_matrix);
      }
    };
  }

  // Consumer: one stage's products are always in flight while the next one is waited for.
  template <class Tile, class Meanwhile>
  OK_INLINE void multiply(Accumulator<16, kWidth>& c, const Tile& tile, int group, Stage* stages,
                          Pipeline<kStages, kCluster>& pipeline, PipelineState<kStages>& state,
                          Meanwhile meanwhile) const {
    int previous = 0;
    for (Index k = tile.k_begin; k < tile.k_end; k += kStageDepth) {
      pipeline.consumer_wait(state);
      const Stage& stage = stages[state.stage];
      start_gemm_ss<kStageDepth, kAKMajor, kBKMajor>(c, stage.a[group], 0, stage.b,
                                                     k > tile.k_begin);
      wgmma_wait<1>();  // The products of the previous stage have ended.
      if (k > tile.k_begin) pipeline.consumer_release(previous);
      previous = state.stage;
      state.advance();
      meanwhile();
    }
    wgmma_wait<0>();
    fence_operands(c);
    pipeline.consumer_release(previous);
  }
};

enum class Output { kByTma, kByElements, kPartialSums };

template <u32 kSharedBytes, int kGroups, int kWidth, int kStages, int kCluster, int kBoxRows,
          bool kAKMajor, bool kBKMajor, Output kOutput, class P, class Index = typename P::Index>
__global__ void __launch_bounds__(kWarpgroup*(kGroups + 1), 1)
    matmul_hopper(const __grid_constant__ TmaTensor<Index> c,
                  const __grid_constant__ TmaTensor<Index> a,
                  const __grid_constant__ TmaTensor<Index> b, const __grid_constant__ P p,
                  u32 tiles, u32 splits, u32 rows_of_a) {
  using Loop = Mainloop<kGroups, kWidth, kStages, kCluster, kBoxRows, kAKMajor, kBKMajor, P>;
  TileScheduler<64 * kGroups, kWidth, kCluster, P> scheduler{p, tiles, splits};
  Loop mainloop{p, a, b, rows_of_a};
  if constexpr (kOutput == Output::kPartialSums) {
    warp_specialized_gemm<kSharedBytes>(scheduler, mainloop, FloatEpilogue<kGroups, kWidth, P>{p});
  } else {
    using Epilogue = RoundingEpilogue<kGroups, kWidth, kOutput == Output::kByTma, P>;
    warp_specialized_gemm<kSharedBytes>(scheduler, mainloop, Epilogue{p, c});
  }
}

}  // namespace ok
