// A few rows of a, as in decoding one token. Each value of b is used at most kRows times, so the
// product is a reduction over b and runs at the speed of memory: no tiles, only wide loads.
#include "../product.h"
#include "collective.cuh"
#include "vector.cuh"

namespace ok {

constexpr int kThreads = 256, kUnroll = 4;

// b runs along k: kLanes threads share a column, and a's vectors come from the L1 cache.
template <int kRows, int kLanes, int kWidth, class P>
__global__ void __launch_bounds__(kThreads) matmul_skinny_along(P p) {
  using Index = typename P::Index;
  using Run = Vector<typename P::Stored, kWidth>;
  auto tile = p.tile(blockIdx.x, kRows, kThreads / kLanes);
  auto one = p[tile.matrix];
  Index column = tile.column + threadIdx.x / kLanes, end = column < p.n ? p.k : 0;
  auto bias = p.stored_bias(column);

  struct Sums {
    typename P::W of_row[kRows];
    OK_INLINE Sums operator+(Sums other) const {
#pragma unroll
      for (int r = 0; r < kRows; ++r) other.of_row[r] += of_row[r];
      return other;
    }
  } sums = {};
  for (Index first = threadIdx.x % kLanes * kWidth; first < end;
       first += kUnroll * kLanes * kWidth) {
    Run a[kUnroll][kRows] = {}, b[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Index k = first + u * kLanes * kWidth;
      if (k < end) b[u] = Run::load(one.b.at(column, k));
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (k < end && r < p.m) a[u][r] = Run::load(one.a.at(r, k));
      }
    }
    Sums batch = {};
#pragma unroll
    for (int e = 0; e < kUnroll * kWidth * kRows; ++e) {
      int u = e / kRows / kWidth, i = e / kRows % kWidth, r = e % kRows;
      batch.of_row[r] += a[u][r].unpack()[i] * b[u].unpack()[i];
    }
    sums = sums + batch;
  }
  sums = group_reduce<kLanes, Combining<Plus>>(sums);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (threadIdx.x % kLanes == 0) p.put(one, 0, r, column, sums.of_row[r], bias);
  }
}

// b runs across its columns: kAcross threads take neighbouring vectors, and the rest of the block,
// and the splits, share out k.
template <int kRows, int kAcross, int kWidth, class P>
__global__ void __launch_bounds__(kThreads) matmul_skinny_across(P p) {
  using W = typename P::W;
  using Index = typename P::Index;
  using Run = Vector<typename P::Stored, kWidth>;
  constexpr int kDown = kThreads / kAcross, kColumns = kAcross * kWidth;
  __shared__ W shared[kDown][kRows][kColumns];
  auto tile = p.tile(blockIdx.x, kRows, kColumns);
  auto one = p[tile.matrix];
  int own = threadIdx.x % kAcross * kWidth, down = threadIdx.x / kAcross;
  Index begin = blockIdx.y * p.per_split;
  Index end = tile.column + own < p.n ? smaller(p.k, begin + p.per_split) : 0;

  W sums[kRows][kWidth] = {};
  for (Index first = begin + down; first < end; first += kUnroll * kDown) {
    typename P::Stored a[kUnroll][kRows] = {};
    Run b[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Index k = first + u * kDown;
      if (k < end) b[u] = Run::load(one.b.at(tile.column + own, k));
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (k < end && r < p.m) a[u][r] = *one.a.at(r, k);
      }
    }
#pragma unroll
    for (int e = 0; e < kUnroll * kWidth * kRows; ++e) {
      int u = e / kRows / kWidth, i = e / kRows % kWidth, r = e % kRows;
      sums[r][i] += widen(a[u][r]) * b[u].unpack()[i];
    }
  }

#pragma unroll
  for (int e = 0; e < kRows * kWidth; ++e)
    shared[down][e / kWidth][own + e % kWidth] = sums[e / kWidth][e % kWidth];
  __syncthreads();
  for (int e = threadIdx.x; e < kRows * kColumns; e += kThreads) {
    W total = 0;
#pragma unroll
    for (int d = 0; d < kDown; ++d) total += shared[d][e / kColumns][e % kColumns];
    p.put(one, blockIdx.y, e / kColumns, tile.column + e % kColumns, total);
  }
}

}  // namespace ok
