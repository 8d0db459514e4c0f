// Which tiles of queries a block of hopper.cu takes, and which keys each of them visits.
#pragma once
#include "sm90/scheduler.cuh"

#include "hopper_loads.cuh"

namespace ok {

// Heads go `together` at a time, so that their keys share the L2 cache. Under a causal mask a
// tile's work grows with its place, so within a section the tiles are sorted: the last section runs
// from long to short, the one before it from short to long, and so on. The work so changes smoothly
// from item to item, which is what `item_of_round` needs to deal it out evenly.
struct Sections {
  u32 heads, tiles, together, count;

  OK_INLINE u32 items() const { return heads * tiles; }

  OK_INLINE void locate(u32 item, u32& head, u32& tile) const {
    u32 section = item / (together * tiles), before = section * together;
    u32 own = smaller(together, heads - before), within = item - before * tiles;
    head = before + within % own;
    tile = (count - section) % 2 ? tiles - 1 - within / own : within / own;
  }
};

// One warp works this out and leaves it in shared memory, so the others do no index arithmetic.
template <class Params, int kHeight, int kStep>
struct QueryTile {
  static constexpr int kMostListed = Params::kMasks ? 256 : 4;
  i64 offsets[Params::kPlaces];
  Dropout dropout;
  int first_query, keys, first_step, steps;
  u16 listed[kMostListed];  // For a summarized mask: each step's place times 4, plus its summary.

  OK_INLINE auto head(const Params& params) const {
    return params.head_at([&](int place) { return offsets[place]; });
  }

  static OK_INLINE bool is_listed(const Params& params) {
    return Params::kMasks && params.first.mask_tiles.data;
  }
  OK_INLINE int key(const Params& params, int step) const {
    return (is_listed(params) ? listed[step] / 4 : first_step + step) * kStep;
  }
  OK_INLINE bool is_mixed(const Params& params, int step) const {
    return !is_listed(params) || listed[step] & kChangesSome;
  }

  // Under a causal mask, an earlier warpgroup stops sooner. Each takes at least one step.
  OK_INLINE int steps_of(const Params& params, int group) const {
    int query = first_query + 64 * group;
    if (query >= params.queries) return 1;
    int own = ceil_div(params.band(keys).end_of_keys(query + 63), kStep) - first_step;
    return is_listed(params) ? steps : larger(1, own);
  }

  // A whole warp calls this.
  OK_INLINE void describe(const Params& params, u32 number, u32 tile) {
    u32 lane = threadIdx.x % kWarp, members = params.inner.count;
    i64 offset = offset_of_lane(params, number / members, number % members);
    if (lane < Params::kPlaces) offsets[lane] = offset;
    __syncwarp();

    auto h = head(params);
    auto band = params.band(h);
    int query = tile * kHeight, end = ceil_div(band.end_of_keys(query + kHeight - 1), kStep);
    int first = smaller(band.first_key(query) / kStep, larger(end, 1) - 1), count = end - first;
    if (is_listed(params)) {
      count = 0;
#pragma unroll 1
      for (int base = first; base < end; base += kWarp) {
        u32 summary = base + lane < end ? h.mask_tiles(tile, base + lane) : 0;
        u32 shown = __ballot_sync(0xffffffff, summary & kShowsSome);
        int place = count + __popc(shown & ((1u << lane) - 1));
        if (summary & kShowsSome) listed[place] = 4 * (base + lane) + summary;
        count += __popc(shown);
      }
      if (count == 0 && lane == 0) listed[0] = 4 * first + kMixed;
    }
    if (lane == 0) {
      dropout = params.dropout(h);
      first_query = query;
      keys = band.keys;
      first_step = first;
      steps = larger(count, 1);
    }
    __syncwarp();
  }
};

}  // namespace ok
