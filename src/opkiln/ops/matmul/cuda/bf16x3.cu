// float32 products on tensor cores, at float32 accuracy ("bf16x3").
//
// A float is exactly the sum of three bfloat16 parts of 8 bits each, with the same range. Of the
// nine products of parts, the three smallest lie below float32's rounding, so six remain, and on an
// H100 they run at sixteen times the rate of float32 arithmetic. The skeleton is that of hopper.cu.
//
// Tensor cores truncate as they accumulate, which over a long sum is far worse than rounding. So
// they only ever sum one stage, smallest products first, and ordinary additions carry the total.
#include "hopper_parts.cuh"

namespace ok {

// An earlier launch has written each matrix's three parts one after another. `parts` gives a
// matrix's offset in c, and then the offsets of its first parts of a and b.
template <bool kAKMajor, bool kBKMajor, class Parts, class P>
struct Bf16x3Mainloop {
  using Index = typename P::Index;
  static constexpr int kConsumers = 2, kWidth = 128, kStages = 2, kCluster = 1, kParts = 3;
  struct Stage {
    Box<bf16, 64> a[kParts][2], b[kParts][2];
  };

  const P& p;
  const TmaTensor<typename Parts::Index>&a, &b;
  const Parts& parts;

  OK_INLINE void prefetch() const {
    a.map.prefetch();
    b.map.prefetch();
  }

  // Producer: returns the function that starts the loads of one stage.
  template <class Tile>
  OK_INLINE auto loader(const Tile& tile) const {
    auto offsets = parts.offsets(tile.matrix);
    int a_matrix = a.matrix_at(offsets[1]), b_matrix = b.matrix_at(offsets[2]);
    return [&, a_matrix, b_matrix](Stage& stage, Mbarrier& full, int k) {
      full.arrive_and_expect(sizeof(Stage));
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i) {
        int part = i / 2, half = i % 2;
        stage.a[part][half].template load<kAKMajor>(a.map, full, tile.row + 64 * half, k,
                                                    a_matrix + part);
        stage.b[part][half].template load<kBKMajor>(b.map, full, tile.column + 64 * half, k,
                                                    b_matrix + part);
      }
    };
  }

  // Consumer: six products for each stage, and then ordinary additions to the total.
  template <class Tile>
  OK_INLINE void multiply(Accumulator<16, kWidth>& total, const Tile& tile, int group,
                          Stage* stages, Pipeline<kStages>& pipeline,
                          PipelineState<kStages>& state) const {
    constexpr int kPartOfA[] = {2, 0, 1, 1, 0, 0}, kPartOfB[] = {0, 2, 1, 0, 1, 0};
    Accumulator<16, kWidth> terms;
    total = {};
    for (Index k = tile.k_begin; k < tile.k_end; k += kStageDepth) {
      pipeline.consumer_wait(state);
      const Stage& stage = stages[state.stage];
#pragma unroll
      for (int i = 0; i < 6; ++i) {
        start_gemm_ss<kStageDepth, kAKMajor, kBKMajor>(terms, stage.a[kPartOfA[i]][group], 0,
                                                       stage.b[kPartOfB[i]][0], i > 0);
      }
      wgmma_wait<0>();
      fence_operands(terms);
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

template <u32 kSharedBytes, bool kAKMajor, bool kBKMajor, class Parts, class P,
          class Index = typename Parts::Index>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    matmul_bf16x3(const __grid_constant__ TmaTensor<Index> a,
                  const __grid_constant__ TmaTensor<Index> b, const __grid_constant__ P p,
                  const __grid_constant__ Parts parts, u32 tiles, u32 splits) {
  warp_specialized_gemm<kSharedBytes>(TileScheduler<128, 128, 1, P>{p, tiles, splits},
                                      Bf16x3Mainloop<kAKMajor, kBKMajor, Parts, P>{p, a, b, parts},
                                      FloatEpilogue<P>{p});
}

}  // namespace ok
