// One read and one write: a tile waits in registers while it looks back for the tiles before it.
//
// kLanes threads share a tile, from one for the shortest rows up to the block. Each warp has a
// stretch of it, kCount vectors for each lane, and scans that with shuffles.
#include "look_back.cuh"
#include "scan.h"
#include "vector.cuh"

namespace ok {

// The sum over the lanes before this one in its group of kLanes; `total` gets the whole group's.
template <int kLanes, class Value>
OK_INLINE Value scan_lanes(Value own, Value& total) {
  Value before = 0;
  total = own;
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) {
    Value other = exchange(total, mask);
    if (threadIdx.x & mask) before += other;
    total += other;
  }
  return before;
}

// kLevels is 0 where a row is one tile. Otherwise `ticket` is followed by each row's posts.
template <int kThreads, int kLanes, int kWidth, int kCount, bool kRagged, int kLevels, class S>
__global__ void __launch_bounds__(
    kThreads, kRagged || sizeof(typename S::Value) > 4 || sizeof(typename S::Index) > 4 ? 3 : 4)
    scan_single_pass(S scan, u64* ticket, u32 tiles, u32 posts_per_row) {
  using Value = typename S::Value;
  using Index = typename S::Index;
  using In = Vector<typename S::Input, kWidth>;
  using Out = Vector<typename S::Output, kWidth>;
  constexpr int kGroup = smaller(kLanes, kWarp), kWarps = kLanes / kGroup;

  // Tiles are handed out in the order that blocks start, so a tile only waits for running ones.
  Index position = Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  u32 tile = 0;
  if constexpr (kLevels > 0) {
    __shared__ u32 number;
    if (threadIdx.x == 0) number = atomicAdd(ticket, u64(1));
    __syncthreads();
    position = number / tiles;
    tile = number % tiles;
  }
  bool exists = position < scan.space.count;
  auto row = scan[exists ? position : 0];
  Index length = exists ? scan.length : 0;

  // Vectors sit on aligned addresses, so a kRagged row starts `shift` elements into its first.
  int lane = threadIdx.x % kLanes, misalignment = u64(row.y) / sizeof(*row.y) % kWidth;
  int shift = !kRagged ? 0 : S::kBackwards ? kWidth - 1 - misalignment : misalignment;
  Index first =
      (Index(tile) * kLanes * kCount + lane / kGroup * kGroup * kCount + lane % kGroup) * kWidth -
      shift;
  auto start = [&](int k) { return first + k * kGroup * kWidth; };
  auto is_whole = [&](int k) { return start(k) >= 0 && start(k) + kWidth <= length; };
  auto is_partial = [&](int k) { return kRagged && !is_whole(k) && start(k) < length; };
  auto offset = [&](int k, Index step) {
    return kWidth == 1 ? start(k) * step : S::kBackwards ? -(start(k) + kWidth - 1) : start(k);
  };
  auto in_memory = [](int i) { return S::kBackwards ? kWidth - 1 - i : i; };

  In held[kCount] = {};
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if (is_whole(k)) held[k] = In::load(row.x + offset(k, row.x_step));
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if (!is_partial(k)) continue;
    typename In::Values values = {};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (start(k) + i >= 0 && start(k) + i < length) values[in_memory(i)] = row.get(start(k) + i);
    }
    held[k] = In::pack(values);
  }

  __shared__ Value before[kCount][kThreads];  // each thread's own; registers are for the tile
  Value stretch = 0;
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    Value own = 0, total;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) own += Value(held[k].unpack()[in_memory(i)]);
    before[k][threadIdx.x] = stretch + scan_lanes<kGroup>(own, total);
    stretch += total;
    held[k].keep_packed();
  }

  Value earlier_warps = 0, carry = 0;
  if constexpr (kWarps > 1) {
    __shared__ Value stretches[kThreads / kWarp], earlier_tiles;
    int warp = threadIdx.x / kWarp;
    if (threadIdx.x % kWarp == 0) stretches[warp] = stretch;
    __syncthreads();
    Value total = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      if (w == warp % kWarps) earlier_warps = total;
      total += stretches[warp / kWarps * kWarps + w];
    }
    if constexpr (kLevels > 0) {
      if (warp == 0) {
        auto* posts = reinterpret_cast<Post<Value>*>(ticket + 1) + i64(position) * posts_per_row;
        Value earlier = look_back<kLevels>(posts, tile, tiles, total);
        if (threadIdx.x == 0) earlier_tiles = earlier;
      }
      __syncthreads();
      carry = earlier_tiles;
    }
  }

#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    typename Out::Values sums;
    Value sum = earlier_warps + before[k][threadIdx.x];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      sum += Value(held[k].unpack()[in_memory(i)]);
      sums[in_memory(i)] = carry + sum;  // the large term comes last, so it rounds once
    }
    if (is_whole(k)) Out::pack(sums).store(row.y + offset(k, row.y_step));
    if (!is_partial(k)) continue;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (start(k) + i >= 0 && start(k) + i < length) row.set(start(k) + i, sums[in_memory(i)]);
    }
  }
}

}  // namespace ok
