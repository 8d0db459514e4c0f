// A block stages tiles of a and b in shared memory, so that each value loaded from global memory
// serves kTile threads. A multiplication still takes two loads, now from shared memory.
#include "../product.h"

namespace ok {

template <int kTile, class P>
__global__ void matmul_tiled(P p) {
  using W = typename P::W;
  using Index = typename P::Index;
  __shared__ W a[kTile][kTile], b[kTile][kTile];
  auto tile = p.tile(blockIdx.x, kTile, kTile);
  auto one = p[tile.matrix];
  int y = threadIdx.y, x = threadIdx.x;
  Index row = tile.row + y, column = tile.column + x;

  W sum = 0;
  for (Index k = 0; k < p.k; k += kTile) {
    a[y][x] = row < p.m && k + x < p.k ? widen(*one.a.at(row, k + x)) : 0;
    b[y][x] = column < p.n && k + y < p.k ? widen(*one.b.at(column, k + y)) : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTile; ++i) sum += a[y][i] * b[i][x];
    __syncthreads();
  }
  p.put(one, 0, row, column, sum);
}

}  // namespace ok
