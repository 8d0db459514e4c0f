// A thread for each element.
//
// A warp reads 32 neighbours from a row of x, and writes them to 32 different rows of y. Memory
// moves in 32-byte sectors, so each of those small writes pays for a whole sector.
#include "matrices.h"

namespace ok {

template <class T, class Batch>
__global__ void transpose_naive(Matrices<T, Batch> m) {
  auto tile = m.tile(blockIdx.x, blockDim.y, blockDim.x);
  int row = threadIdx.y, column = threadIdx.x;
  if (row < tile.rows && column < tile.columns) {
    tile.y[m.in_y(row, column)] = tile.x[m.in_x(row, column)];
  }
}

}  // namespace ok
