// The scheduler and the epilogues that the Hopper products hand to sm90/gemm.cuh.
#pragma once
#include "sm90/epilogue.cuh"
#include "sm90/gemm.cuh"
#include "sm90/scheduler.cuh"

#include "../product.h"

namespace ok {

// Deals out every output tile of every matrix, once for each split of k. The blocks of a cluster
// take tiles that lie one above the other.
template <int kHeight, int kWidth, int kCluster, class P>
struct TileScheduler {
  using Index = typename P::Index;
  struct Tile : P::Tile {
    Index split, k_begin, k_end;
  };
  const P& p;
  u32 tiles, splits;

  template <class Work>
  OK_INLINE void for_each_tile(Work work) const {
    for_each_item<kCluster>(tiles * splits, 0, [&](u32 item, u32) {
      auto tile = p.template tile<16 / kCluster>(item % tiles, kCluster * kHeight, kWidth);
      tile.row += blockIdx.x % kCluster * kHeight;
      Index split = item / tiles, k = split * p.per_split;
      work(Tile{tile, split, k, smaller(p.k, k + p.per_split)});
    });
  }
};

// Stores floats straight from the accumulator: split-K partial sums, or a float32 result. Four
// lanes hold eight neighbours, so pairs of floats fill whole sectors.
template <class P>
struct FloatEpilogue {
  struct Shared {};
  const P& p;

  template <int kWidth, class Tile>
  OK_INLINE void store(Accumulator<16, kWidth>& c, const Tile& tile, int group, Shared) const {
    using Index = typename P::Index;
    auto one = p[tile.matrix];
    bool is_final = kSame<typename P::Stored, float> && !p.partial;
    float* out = is_final ? reinterpret_cast<float*>(one.c) : p.partial_of(one, tile.split, 0, 0);
    Index row_step = is_final ? p.c_row : p.n, step = is_final ? p.c_column : 1;
    Index first_row = tile.row + 64 * group + threadIdx.x % kWarpgroup / kWarp * 16;
    bool in_pairs = step == 1 && row_step % 2 == 0 && p.n % 2 == 0 && u64(out) % 8 == 0;
    c.each([&](float value, int r, int j) {
      if (j % 2) return;
      Index row = first_row + c.row(r), column = tile.column + c.column(j);
      Array<float, 2> pair = {value, c(r, j + 1)};
      if (is_final) {
        pair = {P::activate(pair[0] + p.bias_of(column)),
                P::activate(pair[1] + p.bias_of(column + 1))};
      }
      if (row >= p.m || column >= p.n) return;
      float* to = out + (row * row_step + column * step);
      if (in_pairs) {
        Vector<float, 2>::pack(pair).store(to);
      } else {
        *to = pair[0];
        if (column + 1 < p.n) to[step] = pair[1];
      }
    });
  }

  OK_INLINE void finish() const {}
};

// Adds the bias, applies the activation, rounds to 16 bits, and stores 64 columns at a time.
template <int kConsumers, bool kByTma, class P>
struct RoundingEpilogue {
  using T = typename P::Stored;
  using Index = typename P::Index;
  struct Shared {
    Box<T, 64> staging[kConsumers][2];  // One of the two is filled while the other is stored.
  };
  const P& p;
  const TmaTensor<Index>& out;
  int turn = 0;

  template <int kWidth, class Tile>
  OK_INLINE void store(Accumulator<16, kWidth>& c, const Tile& tile, int group, Shared& shared) {
    constexpr int kColumns = smaller(kWidth, 64);
    Index row = tile.row + 64 * group;
    if (row >= p.m) return;
    if (p.partial) return FloatEpilogue<P>{p}.store(c, tile, group, {});
    T* matrix = p[tile.matrix].c;

#pragma unroll
    for (int done = 0; done < kWidth; done += 64) {
      // If the width is no multiple of 64, the last Box overlaps the one before it.
      int first = smaller(done, kWidth - kColumns);
      Index column = tile.column + first;
      if (p.bias) {
#pragma unroll
        for (int j = done / 4; j < (first + kColumns) / 4; ++j) {
          float bias = p.bias_of(tile.column + c.column(j));
          c(0, j) += bias;
          c(1, j) += bias;
        }
      }
      Box<T, 64>& box = shared.staging[group][turn ^= 1];
      auto stage = [&] {
        stage_rows<kColumns>(box, threadIdx.x / kWarp % 4 * 16, [&](int i) {
          auto values = c.tile(first + 16 * i);
#pragma unroll
          for (float& value : values.at) value = P::activate(value);
          return Vector<T, 8>::pack(values);
        });
      };
      if constexpr (kByTma) {
        store_by_tma(out.map, box, group, row, column, out.matrix_at(matrix - p.c), stage);
      } else {
        stage();
        __syncwarp();
        T* corner = matrix + (i64(row) * p.c_row + i64(column) * p.c_column);
        store_by_elements<kColumns>(box, corner, p.c_row, p.c_column, p.m - row, p.n - column);
      }
    }
  }

  // Shared memory must outlast the stores that read it.
  OK_INLINE void finish() const {
    if (kByTma && threadIdx.x % kWarpgroup == 0) tma_store_wait<0>();
  }
};

}  // namespace ok
