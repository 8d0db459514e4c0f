// A scan along a dimension that is not the fastest in memory, so that rows lie side by side.
//
// A vector holds one element of each of kWidth rows. kAcross threads take neighbouring vectors,
// and the block walks along the rows a chunk at a time, each thread with kCount steps of it.
#include "scan.h"
#include "vector.cuh"

namespace ok {

// With too few rows to fill the device, gridDim.y blocks share them: a first launch with
// kTotalsOnly leaves each part's total in `parts`.
template <bool kTotalsOnly, int kThreads, int kAcross, int kWidth, int kCount, class S>
__global__ void __launch_bounds__(kThreads) scan_columns(S scan, typename S::Value* parts) {
  using Value = typename S::Value;
  using Index = typename S::Index;
  using Values = Array<Value, kWidth>;
  constexpr int kDown = kThreads / kAcross, kChunk = kDown * kCount;
  int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  Index position = Index(blockIdx.x) * kAcross + across;
  bool exists = position < scan.space.count;
  auto row = scan[exists ? position : 0];
  auto part = [&](u32 y, int i) -> Value& {
    return parts[((i64(blockIdx.x) * gridDim.y + y) * kWidth + i) * kAcross + across];
  };

  // Adds the values of all the threads down this column to `carry`, and gives what was there
  // before this thread's own.
  Values carry = {};
  auto accumulate = [&](Values own) {
    __shared__ Value shared[kWidth][kThreads];
    Values before = carry, total = own;
    if constexpr (kDown > 1) {
      auto publish = [&] {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kWidth; ++i) shared[i][threadIdx.x] = own[i];
        __syncthreads();
      };
#pragma unroll
      for (int distance = 1; distance < kDown; distance *= 2) {
        publish();
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          own[i] += down >= distance ? shared[i][threadIdx.x - distance * kAcross] : 0;
      }
      publish();
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        before[i] += down > 0 ? shared[i][threadIdx.x - kAcross] : 0;
        total[i] = shared[i][kThreads - kAcross + across];
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) carry[i] += total[i];
    return before;
  };

  Values own = {};
  if (!kTotalsOnly && blockIdx.y > 0) {
    for (u32 y = down; y < blockIdx.y; y += kDown) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) own[i] += part(y, i);
    }
    accumulate(own);
  }

  Index chunks = ceil_div<Index>(scan.length, kChunk),
        per_block = ceil_div<Index>(chunks, gridDim.y);
  for (Index chunk = blockIdx.y * per_block;
       chunk < smaller<Index>(chunks, (blockIdx.y + 1) * per_block); ++chunk) {
    Index first = chunk * kChunk + down * kCount;
    Vector<typename S::Input, kWidth> held[kCount] = {};
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (exists && first + k < scan.length)
        held[k] = held[k].load(row.x + (first + k) * row.x_step);
    }
    if (!kTotalsOnly) own = {};
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) own[i] += Value(held[k].unpack()[i]);
      held[k].keep_packed();
    }
    if constexpr (!kTotalsOnly) {
      Values sums = accumulate(own);
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i] += Value(held[k].unpack()[i]);
        auto results = Vector<typename S::Output, kWidth>::pack(sums);
        if (exists && first + k < scan.length) results.store(row.y + (first + k) * row.y_step);
      }
    }
  }

  if constexpr (kTotalsOnly) {
    accumulate(own);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (down == 0) part(blockIdx.y, i) = carry[i];
    }
  }
}

}  // namespace ok
