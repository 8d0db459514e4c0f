// What the producers of the Hopper kernels load without TMA: masks, and the last keys of a
// sequence.
#pragma once
#include "sm90/pipeline.cuh"
#include "sm90/tile.cuh"

#include "mask_tiles.cuh"
#include "softmax.cuh"
#include "tensor_core.cuh"

namespace ok {

// Rows in shared memory are whole Boxes wide, though the products stop at kHead.
template <class Params, int kRows>
using HeadTile = SharedTile<typename Params::Stored, kRows, ceil_div(Params::kHead, 64) * 64>;

// Returns a head's offset in the place that has this lane's number. A warp so finds them all at the
// cost of one, and in few registers.
template <class Params>
OK_INLINE i64 offset_of_lane(const Params& params, u32 group, u32 member) {
  int place = smaller<int>(threadIdx.x % kWarp, Params::kPlaces - 1);
  return params.outer.offset(group, place) + params.inner.offset(member, place);
}

// A warp loads a tile of K or V. TMA knows only the tensor's length, so where a sequence ends
// before that, the warp copies the rows itself: what lies beyond them could be NaN.
template <class Params, class Tile, class T>
OK_INLINE void load_keys(const Params& params, Tile& tile, Mbarrier& full,
                         const TmaTensor<i64>& tensor, Matrix<const T> first, i64 offset, int key,
                         int keys, int columns) {
  constexpr int kRows = sizeof(tile.boxes[0]) / kSwizzleBytes, kAcross = sizeof(tile) / kRows / 16;
  u32 lane = threadIdx.x % kWarp;
  if (Params::kBounded && keys < smaller(key + kRows, params.keys)) {
#pragma unroll 1
    for (u32 i = lane; i < kRows * kAcross; i += kWarp) {
      int row = i / kAcross, column = i % kAcross * 8;
      bool inside = key + row < keys && column < columns;
      const T* from = first.row(key + row) + offset + column;
      cp_async<16>(tile.boxes[column / 64].at(row, column % 64), from, inside ? 16 : 0);
    }
    cp_async_commit();
    cp_async_wait<0>();
    fence_async_proxy();
    __syncwarp();
    if (lane == 0) full.arrive();
  } else if (lane == 0) {
    full.arrive_and_expect(sizeof(tile));
    tile.load(tensor, full, offset, key);
  }
}

constexpr int kMaskWarps = 2;

// A tile of the mask, for one consumer warpgroup. A mask's rows may start anywhere, which TMA
// cannot follow. So each is copied from the 16-byte boundary before it, and readers skip the
// difference.
template <class Params, int kQueries, int kKeys, class M = typename Params::Mask>
struct MaskTile {
  static constexpr int kRows = Params::kMasking == Masking::kFull ? kQueries : 1;
  static constexpr int kChunks = kKeys * sizeof(M) / 16 + 1;
  alignas(16) u8 bytes[kRows][16 * (kChunks | 1)];  // An odd pitch spreads rows over the banks.
  Pipeline<1> pipeline;

  OK_INLINE void init() { pipeline.init(kMaskWarps * kWarp, 4); }

  // The mask's warps call this. What lies outside the mask arrives as zeros, or not at all.
  OK_INLINE void load(const Params& params, Matrix<const M> mask, int query, int key,
                      PipelineState<1> state) {
    Mbarrier& full = pipeline.producer_acquire(state);
    u32 thread = threadIdx.x % (kMaskWarps * kWarp), chunk = thread % 8;
    int length = smaller(kKeys, params.keys - key) * int(sizeof(M));
    const M* start = mask.row(query + thread / 8) + key;
#pragma unroll 2
    for (u32 row = thread / 8; row < kRows; row += 8, start += 8 * mask.row_step) {
      int skipped = u64(start) % 16, left = length + skipped - 16 * chunk;
      if (kRows > 1 && query + row >= params.queries) left = 0;
      auto* from = reinterpret_cast<const u8*>(start) - skipped + 16 * chunk;
#pragma unroll
      for (int i = 0; i < kChunks; i += 8) {
        if (i + 8 <= kChunks || chunk < kChunks - i) {
          int count = larger(0, smaller(16, left - 16 * i));
          cp_async<16>(&bytes[row][16 * (i + chunk)], from + 16 * i, count);
        }
      }
    }
    full.arrive_after_copies();
  }

  // Returns a query's row. `corner` is the low bits of the address of the tile's first element.
  OK_INLINE const M* row(const Params& params, u32 corner, u32 query) const {
    if constexpr (kRows == 1) query = 0;
    u32 skipped = (corner + query * u32(params.first.mask.row_step * sizeof(M))) % 16;
    return reinterpret_cast<const M*>(&bytes[query][skipped]);
  }
};

struct NoMask {
  OK_INLINE void init() {}
};
template <class Params, int kQueries, int kKeys>
using MaskTileOf = If<Params::kMasks, MaskTile<Params, kQueries, kKeys>, NoMask>;

OK_INLINE int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

}  // namespace ok
