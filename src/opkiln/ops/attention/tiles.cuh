// What the flash kernels are made of: tiles in shared memory, and a warp's sums in registers.
#pragma once
#include "collective.cuh"
#include "problem.h"
#include "tensor_core.cuh"
#include "vector.cuh"

namespace ok {

constexpr bool kCopiesInBackground = __CUDA_ARCH__ >= 800;

// How a block is cut: each of its warps owns kRows rows, and meets kStep rows of the other side at
// a time. With kAligned, all rows start and end on 16 bytes.
template <class TheEngine, int kWarps, int kRowsOfWarp, int kRowsOfStep, bool kIsAligned>
struct Cut {
  using Engine = TheEngine;
  static constexpr int kThreads = kWarps * kWarp, kRows = kRowsOfWarp, kStep = kRowsOfStep;
  static constexpr int kHeight = kWarps * kRows;
  static constexpr bool kAligned = kIsAligned;
};

template <class C, int kRows, class P>
using TileOf = typename C::Engine::template Tile<typename P::Stored, kRows, P::kHead>;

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
  template <class C>
  OK_INLINE void fetch(Matrix<const T> from, int first, int rows, int columns) {
    if constexpr (C::kAligned) {
      // A thread keeps to its columns, so that its address only ever moves by whole rows.
      constexpr int kAcross = smaller(kChunks & -kChunks, 8), kDown = C::kThreads / kAcross;
      int row = threadIdx.x / kAcross, left = threadIdx.x % kAcross * kChunk;
      const T* source = from.row(first + row) + left;
#pragma unroll 1  // or the compiler keeps every row's address in registers, which are short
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
      for (int e = threadIdx.x; e < kRows * kHead; e += C::kThreads) {
        int row = e / kHead, column = e % kHead;
        *at(row, column) = first + row < rows && column < columns ? from(first + row, column) : T{};
      }
    }
    if constexpr (kCopiesInBackground) cp_async_commit();
  }

  // What a thread must still do once its copies have landed.
  template <class C> OK_INLINE void complete() {}
};

// After this the whole block sees these tiles, if kPending others have been asked for since.
template <class C, int kPending = 0, class... Tiles>
OK_INLINE void wait_for(Tiles&... tiles) {
  if constexpr (kCopiesInBackground) cp_async_wait<kPending>();
  (tiles.template complete<C>(), ...);
  __syncthreads();
}

// A warp's kRows x kColumns sums, spread as tensor cores have them: four neighbouring lanes share
// a row, and each thread holds two columns in every eight, of one row in every eight.
template <int kRows, int kColumns>
struct Sums {
  static constexpr int kOwnRows = kRows / 8;
  float at[kRows / 16][kColumns / 8][4] = {};

  static OK_INLINE int row(int r) { return 8 * r + threadIdx.x % kWarp / 4; }
  static OK_INLINE int column(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }
  OK_INLINE float& operator()(int r, int c) { return at[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls f(value, r, c) for this thread's own rows r and columns c.
  template <class F>
  OK_INLINE void each(F f) {
#pragma unroll
    for (int c = 0; c < kColumns / 4; ++c) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) f((*this)(r, c), r, c);
    }
  }

  template <bool kAligned, class T>
  OK_INLINE void store(Matrix<T> to, int first, int rows, int columns) {
    each([&](float value, int r, int c) {
      if (first + row(r) >= rows || column(c) >= columns) return;
      if constexpr (!kAligned) {
        to(first + row(r), column(c)) = narrow<T>(value);
      } else if (c % 2 == 0) {
        Vector<T, 2>::pack({value, (*this)(r, c + 1)}).store(to.row(first + row(r)) + column(c));
      }
    });
  }
};

}  // namespace ok
