// The scheduler that the Hopper products hand to sm90/gemm.cuh.
#pragma once
#include "sm90/gemm.cuh"
#include "sm90/scheduler.cuh"

#include "../product.h"

namespace ok {

struct Schedule {
  Divisor<i32> inner;  // the number of tiles, or if the splits of a tile run together, of splits
  u32 items;           // tiles times splits
};

// Deals out every output tile of every matrix, once for each split of k. The blocks of a cluster
// take tiles that lie one above the other, or with kTogether, the splits of one tile.
template <int kHeight, int kWidth, int kCluster, bool kTogether, class P>
struct TileScheduler {
  using Index = typename P::Index;
  struct Tile : P::Tile {
    Index split, k_begin, k_end;
  };
  const P& p;
  Schedule schedule;

  OK_INLINE Tile tile_of(u32 item) const {
    u32 outer = schedule.inner.divide(item), inner = item - outer * schedule.inner.value;
    auto tile = p.tile(kTogether ? outer : inner, kCluster * kHeight, kWidth);
    tile.row += blockIdx.x % kCluster * kHeight;
    Index split = kTogether ? inner : outer, k = split * p.per_split;
    return {tile, split, k, smaller(p.k, k + p.per_split)};
  }

  template <class Work>
  OK_INLINE void for_each_tile(Work work) const {
    for (u32 round = 0, item; (item = item_of_round<kCluster>(round)) < schedule.items; ++round)
      work(tile_of(item));
  }
};

}  // namespace ok
