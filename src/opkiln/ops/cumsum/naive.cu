// The textbook scan, in three launches: the total of each tile, a scan of those totals, and then a
// scan of each tile that starts from the tiles before it. So the input is read twice.
#include "scan.h"

namespace ok {

// Hillis and Steele's scan: after the step of distance d, each thread holds the last 2 d values.
template <int kThreads, class Value>
OK_INLINE Value block_scan(Value value) {
  __shared__ Value shared[kThreads];
  for (int distance = 1; distance < kThreads; distance *= 2) {
    shared[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x >= distance) value += shared[threadIdx.x - distance];
    __syncthreads();
  }
  return value;
}

template <int kThreads, bool kLastPass, class S>
__global__ void scan_naive_tiles(S scan, typename S::Value* totals) {
  using Index = typename S::Index;
  Index tiles = ceil_div<Index>(scan.length, kThreads), tile = blockIdx.x % tiles;
  auto row = scan[blockIdx.x / tiles];
  Index i = tile * kThreads + threadIdx.x;

  auto sum = block_scan<kThreads, typename S::Value>(i < scan.length ? row.get(i) : 0);
  if (!kLastPass && threadIdx.x == kThreads - 1) totals[blockIdx.x] = sum;
  if (kLastPass && i < scan.length) row.set(i, tile > 0 ? totals[blockIdx.x - 1] + sum : sum);
}

// A block for each row of totals.
template <int kThreads, class Value>
__global__ void scan_naive_totals(Value* totals, i64 tiles) {
  __shared__ Value carry;
  totals += blockIdx.x * tiles;
  for (i64 i = threadIdx.x; i - threadIdx.x < tiles; i += kThreads) {
    Value before = i >= kThreads ? carry : 0;
    Value sum = before + block_scan<kThreads, Value>(i < tiles ? totals[i] : 0);
    if (i < tiles) totals[i] = sum;
    if (threadIdx.x == kThreads - 1) carry = sum;
    __syncthreads();
  }
}

}  // namespace ok
