// The flash kernels' tiles in shared memory, and the cp.async copies that fill them.
#pragma once
#include "accumulator.cuh"
#include "tensor_core.cuh"

namespace ok {

constexpr bool kCopiesInBackground = __CUDA_ARCH__ >= 800;

// Each warp of a block owns kRows rows of one side, and meets kStep rows of the other side at a
// time. The Engine multiplies them. With kAligned, all rows start and end on 16 bytes. With
// kPaired, each warp has a partner on the same rows; see flash_grad.cu.
template <class TheEngine, int kWarps, int kRowsOfWarp, int kRowsOfStep, bool kIsAligned,
          bool kIsPaired = false>
struct TileConfig {
  using Engine = TheEngine;
  static constexpr int kThreads = (1 + kIsPaired) * kWarps * kWarp, kRows = kRowsOfWarp,
                       kStep = kRowsOfStep;
  static constexpr int kHeight = kWarps * kRows;
  static constexpr bool kAligned = kIsAligned, kPaired = kIsPaired;
};

template <class Config, int kRows, class Params>
using TileOf =
    typename Config::Engine::template Tile<typename Params::Stored, kRows, Params::kHead>;

// Eight rows in a column must meet no bank twice. So each row has 16 bytes to spare, or else is
// kSwizzled: the 16-byte chunks of each 128 bytes change places, in a way that depends on the row.
template <class T, int kRows, int kHead, bool kSwizzled>
struct alignas(16) RowTile {
  static constexpr int kChunk = 16 / sizeof(T), kChunks = kHead / kChunk;
  T elements[kRows][kHead + (kSwizzled ? 0 : kChunk)];

  OK_INLINE T* at(u32 row, u32 column) {
    return &elements[row][kSwizzled ? column ^ row % 8 * kChunk : column];
  }
  OK_INLINE const T* at(u32 row, u32 column) const {
    return const_cast<RowTile*>(this)->at(row, column);
  }

  // Starts to copy the rows from `first` on. What lies outside `rows` x `columns` arrives as zeros.
  template <class Config>
  OK_INLINE void load(Matrix<const T> from, int first, int rows, int columns) {
    if constexpr (Config::kAligned) {
      // A thread keeps to its columns, so that its address only ever moves by whole rows.
      constexpr int kAcross = smaller(kChunks & -kChunks, 8), kDown = Config::kThreads / kAcross;
      int row = threadIdx.x / kAcross, left = threadIdx.x % kAcross * kChunk;
      const T* source = from.row(first + row) + left;
#pragma unroll 1  // Unrolled, every row's address would take registers, which are scarce.
      for (int i = 0; i < kRows; i += kDown, source += kDown * from.row_step) {
        if (kRows % kDown && row + i >= kRows) break;
#pragma unroll
        for (int j = 0; j < kHead; j += kAcross * kChunk) {
          bool inside = first + row + i < rows && left + j < columns;
          if constexpr (kCopiesInBackground) {
            cp_async<16>(at(row + i, left + j), inside ? source + j : from.data, inside ? 16 : 0);
          } else {
            using Chunk = Vector<T, kChunk>;
            (inside ? Chunk::load(source + j) : Chunk{}).store(at(row + i, left + j));
          }
        }
      }
    } else {
#pragma unroll 4
      for (int e = threadIdx.x; e < kRows * kHead; e += Config::kThreads) {
        int row = e / kHead, column = e % kHead;
        *at(row, column) = first + row < rows && column < columns ? from(first + row, column) : T{};
      }
    }
    if constexpr (kCopiesInBackground) cp_async_commit();
  }

  // A thread calls this once its copies have landed. Only bf16x3_engine.cuh's tiles have work left
  // then.
  template <class Config> OK_INLINE void complete() {}
};

// Waits until the whole block can see these tiles. kPending later loads may still be in flight.
template <class Config, int kPending = 0, class... Tiles>
OK_INLINE void wait_for(Tiles&... tiles) {
  if constexpr (kCopiesInBackground) cp_async_wait<kPending>();
  (tiles.template complete<Config>(), ...);
  __syncthreads();
}

}  // namespace ok
