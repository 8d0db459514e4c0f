// 16-bit products on tensor cores, from sm_80.
//
// One mma.sync multiplies 16 x 16 by 16 x 8 across a warp's registers, and ldmatrix loads those
// fragments from shared memory, transposing them if need be. At that rate the loads must be far
// ahead: cp.async keeps kStages - 1 tiles on their way without passing through registers.
#include "../product.h"
#include "tensor_core.cuh"
#include "vector.cuh"

namespace ok {

constexpr int kThreads = 256, kDepth = 32, kStages = 3;

// kLines lines of an operand by kDepth in shared memory, lying as they do in global memory. The
// 16-byte chunks of a row are permuted by XOR, so that the 8 rows of an ldmatrix meet no bank
// twice.
template <int kLines, bool kKMajor, class T>
struct Stage {
  static constexpr int kRows = kKMajor ? kLines : kDepth, kChunks = kLines * kDepth / 8 / kRows;
  Vector<T, 8> chunks[kRows][kChunks];

  OK_INLINE auto* chunk(int line, int k) {
    int row = kKMajor ? line : k, along = (kKMajor ? k : line) / 8;
    return &chunks[row][along ^ (kChunks >= 8 ? row % 8 : row / 2 % kChunks)];
  }

  // What lies outside the matrix arrives as zeros.
  template <class Index>
  OK_INLINE void fetch(const Lines<T, Index>& from, Index first, Index k, Index end) {
#pragma unroll
    for (int step = 0; step < kRows * kChunks; step += kThreads) {
      u32 i = step + threadIdx.x;
      if (kRows * kChunks < kThreads && i >= kRows * kChunks) break;
      int line = kKMajor ? i / kChunks : i % kChunks * 8,
          depth = kKMajor ? i % kChunks * 8 : i / kChunks;
      Index lines_left = from.count - first - line, depth_left = end - k - depth;
      int count = lines_left > 0 && depth_left > 0
                      ? smaller<Index>(8, kKMajor ? depth_left : lines_left)
                      : 0;
      cp_async<16>(chunk(line, depth), count ? from.at(first + line, k + depth) : from.data,
                   2 * count);
    }
  }

  // Loads a fragment of 16 lines by 16, as four 8 x 8 matrices: the lines first if kLinesFirst.
  template <bool kLinesFirst>
  OK_INLINE void load(u32 (&fragment)[4], int line, int k) {
    int lane = threadIdx.x % 32, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
    line += kLinesFirst ? low : high;
    k += kLinesFirst ? high : low;
    ldmatrix<!kKMajor>(fragment, kKMajor ? chunk(line + lane % 8, k) : chunk(line, k + lane % 8));
  }
};

// Eight warps, 2 x 4, share a tile of kHeight x 128. Rows and pointers are aligned to 16 bytes.
template <int kHeight, bool kAKMajor, bool kBKMajor, class P>
__global__ void __launch_bounds__(kThreads, sizeof(typename P::Index) == 4 ? 2 : 1)
    matmul_mma(P p) {
  using T = typename P::Stored;
  using Index = typename P::Index;
  constexpr int kWidth = 128, kDown = kHeight / 32, kAcross = 4;  // fragments of each warp
  __shared__ Stage<kHeight, kAKMajor, T> a[kStages];
  __shared__ Stage<kWidth, kBKMajor, T> b[kStages];

  auto tile = p.tile(blockIdx.x, kHeight, kWidth);
  auto one = p[tile.matrix];
  Index begin = blockIdx.y * p.per_split, end = smaller(p.k, begin + p.per_split);
  int warp = threadIdx.x / 32, own_row = warp / 4 * (kHeight / 2), own_column = warp % 4 * 32;
  auto fetch = [&](int stage, Index k) {
    if (k < end) {
      a[stage].fetch(one.a, tile.row, k, end);
      b[stage].fetch(one.b, tile.column, k, end);
    }
    cp_async_commit();
  };

  // Prologue: start all stages but one.
  float sums[kDown][kAcross][4] = {};
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, begin + stage * kDepth);

  // Mainloop: refill the stage before, and multiply this one.
  int stage = 0;
  for (Index k = begin; k < end; k += kDepth, stage = stage + 1 < kStages ? stage + 1 : 0) {
    cp_async_wait<kStages - 2>();
    __syncthreads();  // This stage has arrived, and every warp has left the one before.
    fetch(stage ? stage - 1 : kStages - 1, k + (kStages - 1) * kDepth);
#pragma unroll
    for (int d = 0; d < kDepth; d += 16) {
      u32 columns[kAcross / 2][4];
#pragma unroll
      for (int j = 0; j < kAcross / 2; ++j)
        b[stage].template load<false>(columns[j], own_column + 16 * j, d);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        u32 rows[4];
        a[stage].template load<true>(rows, own_row + 16 * i, d);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          mma_m16n8k16<T>(sums[i][j], rows,
                          {columns[j / 2][j % 2 * 2], columns[j / 2][j % 2 * 2 + 1]});
        }
      }
    }
  }

  // Epilogue: each thread stores its own elements.
  int lane = threadIdx.x % 32;
#pragma unroll
  for (int e = 0; e < kDown * kAcross * 4; ++e) {
    int i = e / 4 / kAcross, j = e / 4 % kAcross, part = e % 4;
    Index row = tile.row + own_row + 16 * i + lane / 4 + part / 2 * 8;
    p.put(one, blockIdx.y, row, tile.column + own_column + 8 * j + lane % 4 * 2 + part % 2,
          sums[i][j][part]);
  }
}

}  // namespace ok
