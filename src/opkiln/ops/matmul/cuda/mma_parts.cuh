// What mma.cu and mma_staged.cu share: the tiles in shared memory, a warp's products, the epilogue.
#pragma once
#include "../product.h"
#include "accumulator.cuh"
#include "shared_memory.cuh"
#include "tensor_core.cuh"

namespace ok {

// A block's tile of c, the depth of one stage, and how its warps stand.
template <int kTileHeight, int kTileWidth, int kStageDepth, int kWarpsDown, int kWarpsAcross>
struct MmaTile {
  static constexpr int kHeight = kTileHeight, kWidth = kTileWidth, kDepth = kStageDepth;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarp;
  static constexpr int kWarpHeight = kHeight / kWarpsDown, kWarpWidth = kWidth / kWarpsAcross;
  using Sums = Accumulator<kWarpHeight, kWarpWidth>;

  static OK_INLINE int own_row() { return threadIdx.x / kWarp / kWarpsAcross * kWarpHeight; }
  static OK_INLINE int own_column() { return threadIdx.x / kWarp % kWarpsAcross * kWarpWidth; }
};

// kLines lines of an operand by kDepth in shared memory, lying as they do in global memory. The
// 16-byte chunks of a row are permuted by XOR, so that the 8 rows of an ldmatrix meet no bank
// twice.
template <int kLines, int kDepth, bool kIsKMajor, class T>
struct alignas(128) OperandTile {
  static constexpr bool kKMajor = kIsKMajor;
  static constexpr int kRows = kKMajor ? kLines : kDepth, kColumns = kLines * kDepth / kRows;
  static_assert(kColumns == 32 || kColumns % 64 == 0, "the permutation needs 4 chunks, or 8s");
  T elements[kRows][kColumns];

  OK_INLINE T* at(u32 row, u32 column) {
    return &elements[row][column ^ (kColumns == 32 ? row / 2 % 4 : row % 8) * 8];
  }

  // Loads a fragment of 16 lines by 16, as four 8 x 8 matrices: the lines first if kLinesFirst.
  template <bool kLinesFirst>
  OK_INLINE void load(u32 (&fragment)[4], u32 line, u32 k) {
    u32 lane = threadIdx.x % kWarp, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
    line += kLinesFirst ? low : high;
    k += kLinesFirst ? high : low;
    ldmatrix<!kKMajor>(fragment, kKMajor ? at(line + lane % 8, k) : at(k + lane % 8, line));
  }
};

template <class Tile, bool kAKMajor, bool kBKMajor, class T>
struct MmaStage {
  OperandTile<Tile::kHeight, Tile::kDepth, kAKMajor, T> a;
  OperandTile<Tile::kWidth, Tile::kDepth, kBKMajor, T> b;
};

// A warp's operands for 16 steps of k.
template <class Tile, class T>
struct Fragments {
  u32 a[Tile::kWarpHeight / 16][4], b[Tile::kWarpWidth / 16][4];

  template <class Stage>
  OK_INLINE void load(Stage& stage, int k) {
#pragma unroll
    for (int i = 0; i < Tile::kWarpHeight / 16; ++i)
      stage.a.template load<true>(a[i], Tile::own_row() + 16 * i, k);
#pragma unroll
    for (int j = 0; j < Tile::kWarpWidth / 16; ++j)
      stage.b.template load<false>(b[j], Tile::own_column() + 16 * j, k);
  }

  OK_INLINE void multiply_into(typename Tile::Sums& sums) const {
#pragma unroll
    for (int j = 0; j < Tile::kWarpWidth / 8; ++j) {
#pragma unroll
      for (int i = 0; i < Tile::kWarpHeight / 16; ++i)
        mma_m16n8k16<T>(sums.at[i][j], a[i], {b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]});
    }
  }
};

// A thread's sums are scattered, so the block's tile passes through shared memory and leaves in
// whole rows. With kAligned, those are dense and start and end on 16 bytes.
template <class Tile, bool kAligned, class P>
struct MmaEpilogue {
  using T = typename P::Stored;
  using Index = typename P::Index;
  static constexpr int kPitch = Tile::kWidth + 8, kRun = kAligned ? 8 : 1;
  alignas(16) T staged[Tile::kHeight][kPitch];

  // The memory may be the mainloop's. This waits until every warp has finished with it.
  OK_INLINE void store(const P& p, const typename P::Tile& tile, typename Tile::Sums& sums) {
    auto one = p[tile.matrix];
    int top = Tile::own_row(), left = Tile::own_column();
    if (p.partial) {
      Matrix<float> to{p.partial_of(one, blockIdx.y, 0, tile.column + left), p.n, 1};
      return sums.template store<kAligned>(to, tile.row + top, p.m, p.n - tile.column - left);
    }
    if (p.bias) {
      float bias;
      sums.each([&](float& x, int r, int c) {
        if (r == 0) bias = p.bias_of(tile.column + left + sums.column(c));
        x += bias;
      });
    }
    sums.each([](float& x, int, int) { x = P::activate(x); });
    __syncthreads();
    sums.template store<true>(Matrix<T>{&staged[top][left], kPitch, 1}, 0, kPitch * 8, kPitch * 8);
    __syncthreads();

    constexpr int kAcross = smaller(Tile::kWidth / kRun, Tile::kThreads);
    int rows = smaller<Index>(Tile::kHeight, p.m - tile.row);
    int columns = smaller<Index>(Tile::kWidth, p.n - tile.column);
    for (int column = threadIdx.x % kAcross * kRun; column < columns; column += kAcross * kRun) {
      T* to = one.c + (tile.row * p.c_row + (tile.column + column) * p.c_column);
#pragma unroll 4
      for (int row = threadIdx.x / kAcross; row < rows; row += Tile::kThreads / kAcross)
        Vector<T, kRun>::load(&staged[row][column]).store(to + row * p.c_row);
    }
  }
};

}  // namespace ok
