// The tiled transpose with every access a whole vector, in global and in shared memory.
//
// A thread loads a square of kWidth x kWidth elements as kWidth vectors and turns it around in its
// registers, which leaves vectors that run along y. Shared memory then only has to sort those
// into rows. Padding would break their alignment, so a row's vectors are permuted by XOR instead.
// Tiles are larger too: each row of one is a long enough run to keep a DRAM page busy.
#include "matrices.h"
#include "vector.cuh"

namespace ok {

template <int kThreads, int kHeight, int kBreadth, int kWidth, bool kWhole, class T, class M,
          class Staged>
OK_INLINE void transpose_tile(const M& m, typename M::Tile tile, Staged& staged) {
  using Run = Vector<T, kWidth>;
  constexpr int kDown = kHeight / kWidth, kAcross = kBreadth / kWidth;  // in squares
  constexpr int kSquares = kDown * kAcross / kThreads;                  // for each thread
  // Rows of `staged` shorter than the 32 banks share them, so they change their permutation less
  // often.
  constexpr int kSharing = larger<int>(1, 128 / (kWidth * kHeight * sizeof(T)));
  auto place = [](int column, int down) { return (down ^ column / (kWidth * kSharing)) % kDown; };

  Run squares[kSquares][kWidth] = {};
#pragma unroll
  for (int s = 0; s < kSquares; ++s) {
    u32 square = s * kThreads + threadIdx.x;
    int row = square / kAcross * kWidth, column = square % kAcross * kWidth;
    if (kWhole || (row < tile.rows && column < tile.columns)) {
#pragma unroll
      for (int r = 0; r < kWidth; ++r) squares[s][r] = Run::load(tile.x + m.in_x(row + r, column));
    }
  }
#pragma unroll
  for (int s = 0; s < kSquares; ++s) {
    u32 square = s * kThreads + threadIdx.x;
    int down = square / kAcross, column = square % kAcross * kWidth;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      Array<T, kWidth> turned;
#pragma unroll
      for (int r = 0; r < kWidth; ++r) turned[r] = squares[s][r].unpack()[c];
      staged[column + c][place(column, down)] = Run::pack(turned);
    }
  }
  __syncthreads();
#pragma unroll
  for (int s = 0; s < kSquares * kWidth; ++s) {
    u32 vector = s * kThreads + threadIdx.x;
    int column = vector / kDown, down = vector % kDown;
    if (kWhole || (down * kWidth < tile.rows && column < tile.columns)) {
      Run run = staged[column][place(column, down)];
      run.store(tile.y + m.in_y(down * kWidth, column));
    }
  }
}

// Tiles are kHeight rows by kBreadth columns of x. Both sizes of a matrix are multiples of kWidth.
template <int kThreads, int kHeight, int kBreadth, int kWidth, class T, class Batch>
__global__ void __launch_bounds__(kThreads) transpose_swizzled(Matrices<T, Batch> m) {
  __shared__ Vector<T, kWidth> staged[kBreadth][kHeight / kWidth];
  auto tile = m.tile(blockIdx.x, kHeight, kBreadth);
  if (tile.rows >= kHeight && tile.columns >= kBreadth) {
    transpose_tile<kThreads, kHeight, kBreadth, kWidth, true, T>(m, tile, staged);
  } else {
    transpose_tile<kThreads, kHeight, kBreadth, kWidth, false, T>(m, tile, staged);
  }
}

}  // namespace ok
