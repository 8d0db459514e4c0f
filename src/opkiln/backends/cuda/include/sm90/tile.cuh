// Tiles in shared memory, in the layout that TMA writes and wgmma reads.
//
// An operand is K-major if its rows in memory run along k, the dimension that a product sums over.
// Otherwise it is MN-major, and each row in memory is one step of k.
#pragma once
#include "indexing.h"
#include "ptx/sm90.cuh"

namespace ok {

constexpr int kWarpgroup = 128;  // threads
constexpr int kSwizzleBytes = 128;
template <class T> constexpr int kBoxColumns = kSwizzleBytes / sizeof(T);

// A batch of matrices in global memory. backends/cuda/tensor_maps.py builds it.
template <class Index>
struct TmaTensor {
  TensorMap map;
  Divisor<Index> matrix_step;

  // Returns the z coordinate of the matrix that starts so many elements into the tensor.
  OK_INLINE int matrix_at(Index offset) const { return matrix_step.divide(offset); }
};

// What one TMA copy moves: rows of 128 bytes. The 16-byte chunks of a row are permuted by the row's
// number, which keeps a column's chunks in different banks. That is the 128-byte swizzle.
template <class T, int kRows>
struct alignas(1024) Box {
  static_assert(kRows % 8 == 0 && kRows <= 256, "a box has up to 256 rows, in groups of 8");
  using Element = T;
  T elements[kRows][kBoxColumns<T>];

  OK_INLINE T* at(int row, int column) { return &elements[row][column ^ row % 8 * kChunk]; }

  // Loads an operand's lines from `line` on (rows of A, or columns of B), and its steps from k on.
  template <bool kKMajor>
  OK_INLINE void load(const TensorMap& map, Mbarrier& full, int line, int k, int matrix) {
    map.load(this, full, kKMajor ? k : line, kKMajor ? line : k, matrix);
  }

  // Returns the matrix descriptor for one wgmma's share of k. Its fields count 16 bytes: the start,
  // the distance to the next Box of lines, and the distance between groups of 8 rows. The top bits
  // name the swizzle.
  template <bool kKMajor>
  OK_INLINE u64 descriptor(int step, int first_row = 0) const {
    static_assert(kKMajor || sizeof(T) == 2, "only 16-bit operands may be MN-major");
    u32 start = (shared_address(this) & 0x3ffff) / 16 + first_row * 8;
    start += step * (kKMajor ? 2 : 128);
    u32 low = start + (sizeof(Box) / 16 << 16), high = 1 << 30 | 1024 / 16;
    u64 both;  // Written in C++, the sums would be done in 64 bits, with a carry.
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
    return both;
  }

 private:
  static constexpr int kChunk = 16 / sizeof(T);
};

// A wider tile, as Boxes side by side.
template <class T, int kRows, int kColumns>
struct SharedTile {
  static_assert(kColumns % kBoxColumns<T> == 0, "a tile is made of whole boxes");
  using Element = T;
  Box<T, kRows> boxes[kColumns / kBoxColumns<T>];

  // Loads whole rows from `first_row` on, of the matrix that starts at `offset` in its tensor.
  template <class Index>
  OK_INLINE void load(const TmaTensor<Index>& from, Mbarrier& full, Index offset, int first_row) {
    int matrix = from.matrix_at(offset);
#pragma unroll
    for (int j = 0; j < kColumns / kBoxColumns<T>; ++j)
      from.map.load(&boxes[j], full, kBoxColumns<T> * j, first_row, matrix);
  }

  // A row of a Box holds four steps of k.
  template <bool kKMajor>
  OK_INLINE u64 descriptor(int step, int first_row = 0) const {
    if constexpr (kKMajor) return boxes[step / 4].template descriptor<true>(step % 4, first_row);
    return boxes[0].template descriptor<kKMajor>(step, first_row);
  }
};

}  // namespace ok
