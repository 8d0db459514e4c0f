// A thread for each element of c. Each multiplication takes two loads from global memory.
#include "../product.h"

namespace ok {

template <class P>
__global__ void matmul_naive(P p) {
  auto tile = p.tile(blockIdx.x, blockDim.y, blockDim.x);
  auto one = p[tile.matrix];
  typename P::Index row = tile.row + threadIdx.y, column = tile.column + threadIdx.x;
  if (row >= p.m || column >= p.n) return;
  typename P::W sum = 0;
  for (typename P::Index k = 0; k < p.k; ++k)
    sum += widen(*one.a.at(row, k)) * widen(*one.b.at(column, k));
  p.finish(one, row, column, sum);
}

}  // namespace ok
