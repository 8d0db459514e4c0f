// The scheduler that the Hopper products hand to sm90/gemm.cuh.
#pragma once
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
    for (u32 round = 0, item; (item = item_of_round<kCluster>(round)) < tiles * splits; ++round) {
      auto tile = p.template tile<16 / kCluster>(item % tiles, kCluster * kHeight, kWidth);
      tile.row += blockIdx.x % kCluster * kHeight;
      Index split = item / tiles, k = split * p.per_split;
      work(Tile{tile, split, k, smaller(p.k, k + p.per_split)});
    }
  }
};

}  // namespace ok
