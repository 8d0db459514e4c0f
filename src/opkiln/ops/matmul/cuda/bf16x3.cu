// float32 products on tensor cores, at float32 accuracy ("bf16x3").
//
// A float is exactly the sum of three bfloat16 parts of 8 bits each, with the same range. Of the
// nine products of parts, the three smallest lie below float32's rounding, so six remain, and on an
// H100 they run at sixteen times the rate of float32 arithmetic. The skeleton is that of hopper.cu.
//
// wgmma can take a from registers, so a is read as it is and split there. Only b needs an earlier
// launch, and the planner makes that the smaller side.
//
// Tensor cores truncate as they accumulate, which over a long sum is far worse than rounding. So
// they only ever sum one stage, smallest products first, and ordinary additions carry the total.
#include "sm90/bf16x3.cuh"

#include "epilogues.cuh"
#include "tile_scheduler.cuh"

namespace ok {

// The three parts of each of b's matrices lie one after another. `parts` gives a
// matrix's offset in c, and then that of its first part of b.
template <int kGroups, int kTileWidth, int kNumStages, bool kAKMajor, bool kBKMajor, class Parts,
          class P>
struct Bf16x3Mainloop {
  using Index = typename P::Index;
  static constexpr int kConsumers = kGroups, kWidth = kTileWidth;
  static constexpr int kStages = kNumStages, kCluster = 1;
  struct Stage {
    Box<float, 64> a[kConsumers][2];  // A Box is 32 floats wide.
    If<kBKMajor, SharedTile<bf16, kWidth, 64>, SharedTile<bf16, 64, ceil_div(kWidth, 64) * 64>>
        b[3];
  };

  const P& p;
  const TmaTensor<Index>& a;
  const TmaTensor<typename Parts::Index>& b;
  const Parts& parts;

  OK_INLINE void prefetch() const {
    a.map.prefetch();
    b.map.prefetch();
  }

  // Producer: returns the function that starts the loads of one stage.
  template <class Tile>
  OK_INLINE auto loader(const Tile& tile) const {
    int a_matrix = a.matrix_at(p.batch.offsets(tile.matrix)[1]);
    int b_matrix = b.matrix_at(parts.offsets(tile.matrix)[1]);
    return [&, a_matrix, b_matrix](Stage& stage, Mbarrier& full, int k) {
      full.arrive_and_expect(sizeof(Stage));
#pragma unroll
      for (int i = 0; i < 2 * kConsumers; ++i) {
        int row = tile.row + 64 * (i / 2), half = 32 * (i % 2);
        stage.a[i / 2][i % 2].template load<kAKMajor>(a.map, full, kAKMajor ? row : row + half,
                                                      kAKMajor ? k + half : k, a_matrix);
      }
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        int column = tile.column - 64;
        for (auto& box : stage.b[part].boxes)
          box.template load<kBKMajor>(b.map, full, column += 64, k, b_matrix + part);
      }
    };
  }

  // Returns this thread's share of the warp's 16 rows of a, for the 16 steps of k from `first` on.
  static OK_INLINE Array<float, 8> fragment(Box<float, 64> (&boxes)[2], int first) {
    Array<float, 8> values;
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      int row = threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4 + e / 2 % 2 * 8;
      int k = first + e / 4 * 8, own = threadIdx.x % 4 * 2;
      if constexpr (kAKMajor) {
        auto pair = Vector<float, 2>::load(boxes[k / 32].at(row, k % 32 + own)).unpack();
        values[e] = pair[0];
        values[e + 1] = pair[1];
      } else {
        values[e] = *boxes[row / 32].at(k + own, row % 32);
        values[e + 1] = *boxes[row / 32].at(k + own + 1, row % 32);
      }
    }
    return values;
  }

  // Consumer: split a, make six products for each stage, and then add them to the total. While one
  // warpgroup splits and adds, the other one has the tensor cores.
  template <class Tile, class Meanwhile>
  OK_INLINE void multiply(Accumulator<16, kWidth>& total, const Tile& tile, int group,
                          Stage* stages, Pipeline<kStages>& pipeline, PipelineState<kStages>& state,
                          Meanwhile) const {
    Accumulator<16, kWidth> terms;
    total = {};
    for (Index k = tile.k_begin; k < tile.k_end; k += kStageDepth) {
      pipeline.consumer_wait(state);
      Stage& stage = stages[state.stage];
      RegisterParts<kStageDepth> left([&](int first) { return fragment(stage.a[group], first); });
      multiply_parts<kStageDepth / 16>(terms, [&](int of_a, int of_b, int step, bool add) {
        wgmma_rs<bf16, kWidth, kBKMajor>(terms.at[0][0], left.at[of_a][step].words.at,
                                         stage.b[of_b].template descriptor<kBKMajor>(step), add);
      });
      pipeline.consumer_release_and_advance(state);
      total.each([&](float& sum, int r, int c) { sum += terms(r, c); });
    }

    // The parts of an infinity are NaN, so a thread that ends with a NaN starts again.
    bool has_nan = false;
    total.each([&](float sum, int, int) { has_nan |= sum != sum; });
    if (has_nan) multiply_without_parts(total, tile, group);
  }

  template <class Tile>
  OK_INLINE void multiply_without_parts(Accumulator<16, kWidth>& total, const Tile& tile,
                                        int group) const {
    auto one = p[tile.matrix];
    Index first_row = tile.row + 64 * group + threadIdx.x % kWarpgroup / kWarp * 16;
    total = {};
#pragma unroll 1
    for (Index k = tile.k_begin; k < tile.k_end; ++k) {
      total.each([&](float& sum, int r, int c) {
        Index row = smaller<Index>(first_row + total.row(r), p.m - 1);
        Index column = smaller<Index>(tile.column + total.column(c), p.n - 1);
        sum += *one.a.at(row, k) * *one.b.at(column, k);
      });
    }
  }
};

template <u32 kSharedBytes, int kGroups, int kWidth, int kStages, bool kAKMajor, bool kBKMajor,
          class Parts, class P>
__global__ void __launch_bounds__(kWarpgroup*(kGroups + 1), 1)
    matmul_bf16x3(const __grid_constant__ TmaTensor<typename P::Index> a,
                  const __grid_constant__ TmaTensor<typename Parts::Index> b,
                  const __grid_constant__ P p, const __grid_constant__ Parts parts,
                  Schedule schedule) {
  using Loop = Bf16x3Mainloop<kGroups, kWidth, kStages, kAKMajor, kBKMajor, Parts, P>;
  warp_specialized_gemm<kSharedBytes>(TileScheduler<64 * kGroups, kWidth, 1, false, P>{p, schedule},
                                      Loop{p, a, b, parts}, FloatEpilogue<kGroups, kWidth, P>{p});
}

}  // namespace ok
