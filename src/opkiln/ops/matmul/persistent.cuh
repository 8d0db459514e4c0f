// What the two Hopper products share: their list of work, and a plain way out for their sums.
#pragma once
#include "hopper.cuh"
#include "overlap.cuh"
#include "product.h"
#include "vector.cuh"

namespace ok {

// Calls work(tile, split, begin, end) for each of this block's tiles. Every role walks the same
// list.
template <int kCluster, class P, class Work>
OK_INLINE void for_each_tile(const P& p, int height, int width, u32 tiles, u32 splits, Work work) {
  for (u32 item = blockIdx.x / kCluster; item < tiles * splits; item += gridDim.x / kCluster) {
    auto tile = p.template tile<16 / kCluster>(item % tiles, kCluster * height, width);
    tile.row += blockIdx.x % kCluster * height;
    typename P::Index split = item / tiles, begin = split * p.per_split;
    work(tile, split, begin, smaller(p.k, begin + p.per_split));
  }
}

// Stores floats straight from an accumulator: partial sums, or a float32 result. Four lanes hold
// eight neighbours, so in pairs they fill whole sectors.
template <class P, class Sums, class Index>
OK_INLINE void put_pairs(const P& p, const typename P::One& one, Index split, Index top, Index left,
                         const Sums& sums) {
  constexpr int kValues = sizeof(sums.values) / sizeof(float);
  bool finishes = kSame<typename P::Stored, float> && !p.partial;
  float* corner = finishes ? reinterpret_cast<float*>(one.c) : p.partial_of(one, split, 0, 0);
  Index pitch = finishes ? p.c_row : p.n, step = finishes ? p.c_column : 1;
  bool in_pairs = step == 1 && pitch % 2 == 0 && p.n % 2 == 0 && u64(corner) % 8 == 0;
#pragma unroll
  for (int e = 0; e < kValues; e += 2) {
    Index row = top + sums.row(e), column = left + sums.column(e);
    Array<float, 2> pair = {sums.values[e], sums.values[e + 1]};
    if (finishes)
      pair = {P::activate(pair[0] + p.bias_of(column)),
              P::activate(pair[1] + p.bias_of(column + 1))};
    if (row >= p.m || column >= p.n) continue;
    float* to = corner + (row * pitch + column * step);
    if (in_pairs) {
      Vector<float, 2>::pack(pair).store(to);
    } else {
      *to = pair[0];
      if (column + 1 < p.n) to[step] = pair[1];
    }
  }
}

}  // namespace ok
