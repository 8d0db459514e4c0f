// How hopper.cu loads one operand's part of a stage.
//
// Where a box overhangs its matrix, TMA writes rows of zeros, each several times as slowly as it
// copies a row. So no such row is asked for: a second tensor map has a box of just the rows that
// are left at the edge. The rest of the stage keeps old values, which reach no result that is
// stored.
#pragma once
#include "sm90/gemm.cuh"

namespace ok {

// A stage holds kLines lines (rows of a, or columns of b), which arrive in boxes of kBoxRows rows.
// If the operand is K-major a row is a line, and otherwise it is one step of k for 64 lines.
template <int kLines, int kBoxRows, bool kKMajor, int kCluster, class Index>
struct TmaOperand {
  static constexpr int kRows = kKMajor ? kLines : ceil_div(kLines, 64) * 64;
  static_assert(kRows % (kCluster * kBoxRows) == 0, "each block of a cluster loads whole boxes");
  TmaTensor<Index> whole;
  TensorMap edge;

  OK_INLINE void prefetch() const {
    whole.map.prefetch();
    edge.prefetch();
  }

  // These two take the lines and the steps of k that the stage needs.
  static OK_INLINE u32 bytes(int lines, int depth) {
    return (kKMajor ? lines : (kLines <= 64 ? 1 : (lines + 63) / 64) * depth) * kSwizzleBytes;
  }

  // In a cluster, a block loads its share of the boxes for all.
  OK_INLINE void load(void* stage, Mbarrier& full, int line, int k, int matrix, int lines,
                      int depth) const {
#pragma unroll(kBoxRows == 32 ? 1 : 4)  // More would overflow the producer's 40 registers.
    for (int own = 0; own < kRows / kCluster; own += kBoxRows) {
      int row = blockIdx.x % kCluster * (kRows / kCluster) + own;
      int first_line = kKMajor ? row : row / 64 * 64, first_k = kKMajor ? 0 : row % 64;
      if ((first_line && first_line >= lines) || (first_k && first_k >= depth)) continue;
      const TensorMap& map =
          (kKMajor ? lines - row : depth - first_k) < kBoxRows ? edge : whole.map;
      int x = kKMajor ? k : line + first_line, y = kKMajor ? line + row : k + first_k;
      map.template load<kCluster>(static_cast<u8*>(stage) + row * kSwizzleBytes, full, x, y,
                                  matrix);
    }
  }
};

}  // namespace ok
