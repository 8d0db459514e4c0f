// float32 products on tensor cores, at float32 accuracy.
//
// A float is exactly the sum of three bfloat16 parts of 8 bits each, with the same range. Of the
// nine products of parts, the three smallest lie below float32's rounding, so six remain, and they
// run at sixteen times the rate of float32 arithmetic. The pipeline is that of hopper.cu.
//
// Tensor cores truncate as they accumulate, which over a long sum is far worse than rounding. So
// they only ever sum one stage, smallest products first, and ordinary additions carry the total.
#include "persistent.cuh"

namespace ok {

constexpr int kParts = 3, kSide = 128, kStages = 2;

struct SplitShared {
  Square<bf16> a[kStages][kParts][2], b[kStages][kParts][2];
  Barrier filled[kStages], emptied[kStages];
};

// `parts` gives each matrix's offset in c and its places in the two tensor maps, where its three
// parts follow each other.
template <bool kAAlongInner, bool kBAlongInner, class Parts, class P>
__global__ void __launch_bounds__(384, 1)
    matmul_split(const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map,
                 P p, Parts parts, u32 tiles, u32 splits) {
  using Index = typename P::Index;
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<SplitShared*>(memory);
  int group = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);

  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.filled) barrier.initialize(1);
    for (Barrier& barrier : shared.emptied) barrier.initialize(8);
    publish_barriers();
  }
  __syncthreads();
  wait_for_earlier_kernel(), let_next_kernel_start();

  Ring<kStages> ring;
  if (group == 2) {
    give_up_registers<40>();
    if (threadIdx.x != 256) return;
    for_each_tile<1>(p, kSide, kSide, tiles, splits, [&](auto tile, Index, Index begin, Index end) {
      auto first = parts.offsets(tile.matrix);
      for (Index k = begin; k < end; k += 64, ring.advance()) {
        Barrier& filled = shared.filled[ring.stage];
        shared.emptied[ring.stage].wait(ring.phase ^ 1);
        filled.expect(4 * kParts * sizeof(Square<bf16>));
#pragma unroll
        for (int i = 0; i < 2 * kParts; ++i) {
          int part = i / 2, half = i % 2;
          shared.a[ring.stage][part][half].fetch<kAAlongInner, 1>(
              a_map, filled, tile.row + 64 * half, k, first[1] + part);
          shared.b[ring.stage][part][half].fetch<kBAlongInner, 1>(
              b_map, filled, tile.column + 64 * half, k, first[2] + part);
        }
      }
    });
  } else {
    take_registers<232>();
    for_each_tile<1>(p, kSide, kSide, tiles, splits,
                     [&](auto tile, Index split, Index begin, Index end) {
      Accumulator<bf16, kSide> stage, total = {};
      for (Index k = begin; k < end; k += 64, ring.advance()) {
        shared.filled[ring.stage].wait(ring.phase);
        constexpr int kOfA[] = {2, 0, 1, 1, 0, 0}, kOfB[] = {0, 2, 1, 0, 1, 0};
#pragma unroll
        for (int i = 0; i < 6; ++i) {
          stage.multiply<kAAlongInner, kBAlongInner>(shared.a[ring.stage][kOfA[i]][group],
                                                     shared.b[ring.stage][kOfB[i]][0], i > 0);
        }
        wait_for_products<0>();
        stage.settle();
        if (threadIdx.x % 32 == 0) shared.emptied[ring.stage].arrive_in<1>(0);
#pragma unroll
        for (int e = 0; e < kSide / 2; ++e) total.values[e] += stage.values[e];
      }

      // The parts of an infinity are NaN. Whoever ends with a NaN sums the real operands
      // instead.
      auto one = p[tile.matrix];
      Index top = tile.row + 64 * group;
      bool spoiled = false;
#pragma unroll
      for (float value : total.values) spoiled |= value != value;
      if (spoiled) {
        total = {};
#pragma unroll 1
        for (Index k = begin; k < end; ++k) {
#pragma unroll
          for (int e = 0; e < kSide / 2; ++e) {
            Index row = smaller<Index>(top + total.row(e), p.m - 1);
            Index column = smaller<Index>(tile.column + total.column(e), p.n - 1);
            total.values[e] += *one.a.at(row, k) * *one.b.at(column, k);
          }
        }
      }
      put_pairs(p, one, split, top, tile.column, total);
    });
  }
}

}  // namespace ok
