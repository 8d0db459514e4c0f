// Each thread keeps a square of sums in registers, and adds to it the outer product of a few values
// of a and a few of b. At 8 x 8, four 16-byte loads from shared memory feed 64 multiplications,
// so at last the arithmetic sets the pace. The next tiles travel while this one is multiplied.
#include "../product.h"
#include "vector.cuh"

namespace ok {

constexpr int kThreads = 256, kDepth = 8;

// A tile of one operand on its way to shared memory, where it lies as [k][line] whichever way it
// lay before. Neighbouring threads load along the direction that memory runs.
template <int kTile, bool kKMajor, class T>
struct Prefetcher {
  static constexpr int kEach = kTile * kDepth / kThreads;
  // The padding spreads the stores over the banks.
  using Staged = Vector<Wide<T>, 4>[kDepth][kTile / 4 + 1];
  T held[kEach];

  static OK_INLINE int line(int i) {
    return kKMajor ? (i * kThreads + threadIdx.x) / kDepth : threadIdx.x % kTile;
  }
  static OK_INLINE int depth(int i) {
    return kKMajor ? threadIdx.x % kDepth : (i * kThreads + threadIdx.x) / kTile;
  }

  template <class Index>
  OK_INLINE void fetch(const Lines<T, Index>& from, Index first, Index k, Index end) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      held[i] = {};
      if (first + line(i) < from.count && k + depth(i) < end)
        held[i] = *from.at(first + line(i), k + depth(i));
    }
  }

  OK_INLINE void deliver(Staged& to) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      reinterpret_cast<Wide<T>*>(to[depth(i)])[line(i)] = widen(held[i]);
  }
};

template <int kTile, bool kAKMajor, bool kBKMajor, class P>
__global__ void __launch_bounds__(kThreads, sizeof(typename P::Index) == 4 ? 2 : 1)
    matmul_registers(P p) {
  using W = typename P::W;
  using Index = typename P::Index;
  // A thread's lines come in fours, 64 apart.
  constexpr int kFours = kTile / 64, kSide = 4 * kFours;
  Prefetcher<kTile, kAKMajor, typename P::Stored> next_a;
  Prefetcher<kTile, kBKMajor, typename P::Stored> next_b;
  __shared__ typename decltype(next_a)::Staged a[2], b[2];

  auto tile = p.tile(blockIdx.x, kTile, kTile);
  auto one = p[tile.matrix];
  Index begin = blockIdx.y * p.per_split, end = smaller(p.k, begin + p.per_split);
  int down = threadIdx.x / 16, across = threadIdx.x % 16;

  W sums[kSide][kSide] = {};
  next_a.fetch(one.a, tile.row, begin, end);
  next_b.fetch(one.b, tile.column, begin, end);
  int stage = 0;
  for (Index k = begin; k < end; k += kDepth, stage ^= 1) {
    next_a.deliver(a[stage]);
    next_b.deliver(b[stage]);
    __syncthreads();  // with two stages, one barrier also keeps the stores off what is being read
    next_a.fetch(one.a, tile.row, k + kDepth, end);
    next_b.fetch(one.b, tile.column, k + kDepth, end);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      Array<W, 4> rows[kFours], columns[kFours];
#pragma unroll
      for (int f = 0; f < kFours; ++f) {
        auto row = a[stage][d][16 * f + down], column = b[stage][d][16 * f + across];
        rows[f] = row.unpack();
        columns[f] = column.unpack();
      }
#pragma unroll
      for (int e = 0; e < kSide * kSide; ++e) {
        int i = e / kSide, j = e % kSide;
        sums[i][j] += rows[i / 4][i % 4] * columns[j / 4][j % 4];
      }
    }
  }

#pragma unroll
  for (int e = 0; e < kSide * kSide; ++e) {
    int i = e / kSide, j = e % kSide;
    p.put(one, blockIdx.y, tile.row + i / 4 * 64 + 4 * down + i % 4,
          tile.column + j / 4 * 64 + 4 * across + j % 4, sums[i][j]);
  }
}

}  // namespace ok
