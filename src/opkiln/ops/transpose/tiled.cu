// A block turns a 32 x 32 tile around in shared memory.
//
// Now a warp reads a row of x and writes a row of y, so both coalesce. The access across rows
// moves to shared memory, where a column of padding puts each row's start in a different bank.
#include "matrices.h"

namespace ok {

template <class T, class Batch>
__global__ void transpose_tiled(Matrices<T, Batch> m) {
  constexpr int kTile = 32, kWarps = 8;
  __shared__ T staged[kTile][kTile + 1];
  auto tile = m.tile(blockIdx.x, kTile, kTile);

#pragma unroll
  for (int step = 0; step < kTile; step += kWarps) {
    int row = step + threadIdx.y, column = threadIdx.x;
    if (row < tile.rows && column < tile.columns) staged[row][column] = tile.x[m.in_x(row, column)];
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < kTile; step += kWarps) {
    int row = threadIdx.x, column = step + threadIdx.y;
    if (row < tile.rows && column < tile.columns) tile.y[m.in_y(row, column)] = staged[row][column];
  }
}

}  // namespace ok
