// What the two Hopper gradients share. A block keeps some rows of K and V while Q and dO stream by.
//
// dQ sums over all blocks: each adds its share to floats in global memory, in whatever order they
// come. So unlike flash_grad.cu, these kernels do not repeat bit for bit.
#pragma once
#include "sm90/epilogue.cuh"

#include "hopper_loads.cuh"
#include "shared_memory.cuh"

namespace ok {

constexpr int kConsumerWarps = 8;
template <class Params> constexpr int kOwnKeys = Params::kHead <= 128 ? 128 : 64;

// dQ in float32, in tiles of 64 queries by up to 64 columns. Until they are complete, they keep the
// accumulator's order: by warp, then by 8 columns, then by lane.
template <int kHead>
struct DqSums {
  using Run = Vector<float, 4>[kWarp];  // 16 queries by 8 columns
  Run runs[4 * kHead / 8];

  static constexpr OK_INLINE int runs_in(int tile) {
    return larger(0, smaller(8, kHead / 8 - 8 * tile));
  }
  OK_INLINE Run* of(int tile, int warp) { return runs + 32 * tile + warp % 4 * runs_in(tile); }
};

// Returns this thread's four values in columns 8 j to 8 j + 7.
template <int kColumns>
OK_INLINE Vector<float, 4> four_of(const Accumulator<16, kColumns>& tile, int j) {
  const float* four = tile.at[0][j];
  return Vector<float, 4>::pack({four[0], four[1], four[2], four[3]});
}

// The keys that a block keeps. Blocks take `heads_together` heads of K at a time, whose data then
// shares the L2 cache. Among those the first keys go first: a causal mask gives them the most work.
// If there are too few such tiles, the `sharers` blocks of a cluster divide one tile's queries.
struct KeyTile {
  u32 kv_head, rank, sharers;
  int first_key;

  template <class Params>
  OK_INLINE KeyTile(const Params& params, u32 heads_together, u32 cluster) : sharers(cluster) {
    u32 tiles = ceil_div(params.keys, kOwnKeys<Params>), number = blockIdx.x / cluster;
    u32 before = number / (tiles * heads_together) * heads_together;
    u32 heads = smaller(heads_together, u32(params.outer.count) - before);
    u32 within = number - before * tiles;
    kv_head = before + within % heads;
    first_key = within / heads * kOwnKeys<Params>;
    rank = blockIdx.x % cluster;
  }
};

// One step of a block: some queries of one head. The producer describes it to the consumers.
struct QueryStep {
  i64 mask_offset;
  Dropout dropout;
  int query;    // negative once there are no more
  u32 dq_sums;  // the first of its DqSums
  u32 summary;
};

// The inputs in shared memory, and the producers that load them.
template <int kStep, int kMaskTiles, class Params>
struct GradientInputs {
  using Tensor = TmaTensor<i64>;
  static constexpr int kStages = 2, kKeys = kOwnKeys<Params>;
  // V comes first, since it alone serves the epilogue while a cluster's sums overwrite the rest.
  HeadTile<Params, kKeys> v, k;
  HeadTile<Params, kStep> q[kStages], dout[kStages];
  using Mask = MaskTileOf<Params, kStep, 64>;

  struct Small {
    Mask masks[kMaskTiles];
    alignas(16) BackwardStats<float> stats[kStages][kStep / 64];
    QueryStep steps[kStages];
    Pipeline<kStages> pipeline;
    Mbarrier kv_full;
  };

  // The whole block calls this.
  OK_INLINE void init(Small& small) {
    if (threadIdx.x == 0) {
      small.pipeline.init(1, kConsumerWarps + Params::kMasks * kMaskWarps);
      small.kv_full.init(2);
      for (Mask& mask : small.masks) mask.init();
      fence_mbarrier_init();
    }
    __syncthreads();
  }

  OK_INLINE void produce(Small& small, int warp, const Params& params, KeyTile tile,
                         const Tensor& of_q, const Tensor& of_k, const Tensor& of_v,
                         const Tensor& of_dout) {
    if (warp == 0) {
      auto h = params.head(tile.kv_head, 0);
      int keys = params.keys_of(h);
      load_keys(params, k, small.kv_full, of_k, params.first.k, h.k.data - params.first.k.data,
                tile.first_key, keys, params.qk_size);
      load_keys(params, v, small.kv_full, of_v, params.first.v, h.v.data - params.first.v.data,
                tile.first_key, keys, params.v_size);
    } else if (warp == 1) {
      stream_queries(small, params, tile, of_q, of_dout);
    } else if constexpr (Params::kMasks) {
      stream_masks(small, params, tile);
    }
  }

  // Lane i of this warp holds the head's offset in place i, and does what needs that offset.
  OK_INLINE void stream_queries(Small& small, const Params& params, KeyTile tile,
                                const Tensor& of_q, const Tensor& of_dout) {
    u32 lane = threadIdx.x % kWarp, members = params.inner.count;
    auto band = params.band(params.head(tile.kv_head, 0));
    int first = band.first_query(tile.first_key) / kStep;
    int steps = ceil_div(band.end_of_queries(tile.first_key + kKeys - 1), kStep) - first;
    if (tile.first_key >= band.keys) steps = 0;
    int share = ceil_div<int>(members * larger(steps, 0), tile.sharers);
    int begin = tile.rank * share, end = begin + share;
    wait_for_previous_grid();

    PipelineState<kStages> state;
#pragma unroll 1
    for (u32 member = 0; member < members; ++member, begin -= steps, end -= steps) {
      i64 offset = offset_of_lane(params, tile.kv_head, member);
      u32 shown = 0, changed = 0;  // for this step and the next ones, from the lowest bit on
#pragma unroll 1
      for (int i = larger(begin, 0); i < smaller(end, steps); ++i, shown >>= 1, changed >>= 1) {
        bool is_listed = Params::kMasks && params.first.mask_tiles.data;
        if (is_listed && (i - larger(begin, 0)) % kWarp == 0) {
          auto summaries = params.first.mask_tiles;
          summaries.data += __shfl_sync(0xffffffff, offset, Params::kMaskTiles);
          u32 own = i + lane < steps ? summaries(first + i + lane, tile.first_key / kKeys) : 0;
          shown = __ballot_sync(0xffffffff, own & kShowsSome);
          changed = __ballot_sync(0xffffffff, own & kChangesSome);
        }
        if (is_listed && shown % 2 == 0) continue;

        Mbarrier& full = small.pipeline.producer_acquire(state);
        QueryStep& step = small.steps[state.stage];
        int query = (first + i) * kStep;
        if (Params::kMasks && lane == Params::kMask) step.mask_offset = offset;
        if (Params::kDrops && lane == Params::kNumber)
          step.dropout = Dropout::of(*params.seed, offset, params.drop_threshold);
        if (lane == 0) {
          step.query = query;
          step.summary = !is_listed || changed % 2 ? kMixed : kShowsSome;
          step.dq_sums =
              ((tile.kv_head * members + member) * ceil_div(params.queries, kStep) + first + i) *
              (kStep / 64);
        }
        __syncwarp();
        if (lane == 0) full.arrive_and_expect(2 * sizeof(q[0]) + sizeof(small.stats[0]));
        if (lane == Params::kQ) q[state.stage].load(of_q, full, offset, query);
        if (lane == Params::kDout) dout[state.stage].load(of_dout, full, offset, query);
        if (lane == Params::kBackwardStats) {
          auto h = params.head_at([&](int) { return offset; });
          bulk_load(small.stats[state.stage], full, h.backward_stats_of(query),
                    sizeof(small.stats[0]));
        }
        state.advance();
      }
    }
    Mbarrier& full = small.pipeline.producer_acquire(state);
    if (lane == 0) {
      small.steps[state.stage].query = -1;
      full.arrive();
    }
  }

  OK_INLINE void stream_masks(Small& small, const Params& params, KeyTile tile) {
    PipelineState<1> mask_state;
#pragma unroll 1
    for (PipelineState<kStages> state;;) {
      small.pipeline.consumer_wait(state);
      const QueryStep& step = small.steps[state.stage];
      if (step.query < 0) return;
      if (step.summary == kMixed) {
        auto mask = params.head_at([&](int) { return step.mask_offset; }).mask;
#pragma unroll 1
        for (int i = 0; i < kMaskTiles; ++i)
          small.masks[i].load(params, mask, step.query, tile.first_key + 64 * i, mask_state);
        mask_state.advance();
      }
      small.pipeline.consumer_release_and_advance(state);
    }
  }
};

// Turns K Q^T into P^T. This warpgroup has the 64 keys from `first_key` on.
template <class Params, class Mask, bool kBounded, int kStep>
OK_INLINE void recompute_p_transposed(const Params& params, Band<kBounded> band,
                                      Accumulator<16, kStep>& s, const QueryStep& step, int query,
                                      const BackwardStats<float>* stats, bool is_large,
                                      int first_key, Mask& mask, PipelineState<1>& mask_state) {
  int own_key = threadIdx.x / kWarp % 4 * 16;
  bool is_scored = false;
  if constexpr (Params::kMasks) {
    if ((is_scored = uniform(step.summary) == kMixed)) {
      auto whole = params.head_at([&](int) { return step.mask_offset; }).mask;
      u32 corner = u64(whole.row(query) + first_key);
      mask.pipeline.consumer_wait(mask_state);
      s.each([&](float& x, int r, int c) {
        // Rows that lie 16 apart start at the same place in their chunk.
        auto* row = mask.row(params, corner, s.column(c % 4));
        row += (Mask::kRows > 1) * c / 4 * 16 * sizeof(mask.bytes[0]) / sizeof(*row);
        x = score(params, x, row[own_key + s.row(r)]);
      });
      mask.pipeline.consumer_release_and_advance(mask_state);
    }
  }
  if (!is_scored) s.each([&](float& x, int, int) { x = score(params, x); });
  recompute_p<kStep / 64>(params, stats, is_large, s, [&](int, int c) { return s.column(c); });

  if (!band.holds(query, kStep, first_key, 64)) {
    s.each([&](float& x, int r, int c) {
      int key = first_key + own_key + s.row(r), first = query + s.column(0);
      int along = s.column(c) - s.column(0);
      bool is_early = along < (key < band.keys ? band.first_query(key) - first : kStep);
      if (is_early || (kBounded && along >= band.end_of_queries(key) - first)) x = 0;
    });
  }
  if constexpr (Params::kDrops)
    for_each_dropped<true>(step.dropout, s, first_key + own_key, query, [](float& p) { p = -p; });
}

// Rounds the weights that dropout has kept, for the product that gives dV.
template <class Params, int kStep>
OK_INLINE auto rounded_kept(Accumulator<16, kStep> p) {
  p.each([](float& x, int, int) { x = kept<Params>(x); });
  return RegisterTile<typename Params::Stored, kStep>(p);
}

// Adds up the accumulators of a cluster's blocks, and tells whether this warp now has the totals.
// Each warp sends its sums to one block, through `room` in that block's shared memory.
template <int kHead, class... Sums>
OK_INLINE bool add_across_cluster(KeyTile tile, void* room, Sums&... sums) {
  if (tile.sharers == 1) return true;
  using Slot = Vector<float, 4>[sizeof...(Sums) * kHead / 8][kWarp];
  u32 warp = uniform_warp_index(), owner = warp % tile.sharers, lane = threadIdx.x % kWarp;
  Slot* slots = static_cast<Slot*>(room) + warp / tile.sharers * (tile.sharers - 1);
  auto for_each_four = [&](auto f) {
    int at = 0;
    auto of = [&](Accumulator<16, kHead>& each) {
#pragma unroll
      for (int j = 0; j < kHead / 8; ++j) f(each.at[0][j], at++);
    };
    (of(sums), ...);
  };
  cluster_sync();  // Every block has finished with its inputs.
  if (tile.rank != owner) {
    u32 to = cluster_address(&slots[tile.rank - (tile.rank > owner)][0][lane], owner);
    for_each_four(
        [&](float (&four)[4], int at) { store_in_cluster(to + at * sizeof((*slots)[0]), four); });
  }
  cluster_sync();
#pragma unroll 1
  for (u32 other = 0; tile.rank == owner && other + 1 < tile.sharers; ++other) {
    for_each_four([&](float (&four)[4], int at) {
      auto more = Vector<float, 4>(slots[other][at][lane]).unpack();
#pragma unroll
      for (int e = 0; e < 4; ++e) four[e] += more[e];
    });
  }
  return tile.rank == owner;
}

// The last launch scales dQ and rounds it. A warpgroup takes each DqSums.
template <class Params>
__global__ void attention_round_dq(Params params, DqSums<Params::kHead>* sums, u32 of_head) {
  using T = typename Params::Stored;
  constexpr int kHead = Params::kHead;
  __shared__ Box<T, 64> staging;
  Matrix<T> to = params.head(blockIdx.x / of_head).dq;
  wait_for_previous_grid();
  Accumulator<16, kHead> dq;
#pragma unroll
  for (int j = 0; j < kHead / 8; ++j) {
    auto run = sums[blockIdx.x].of(j / 8, threadIdx.x / kWarp)[j % 8];
    auto values = Vector<float, 4>(run[threadIdx.x % kWarp]).unpack();
#pragma unroll
    for (int e = 0; e < 4; ++e) dq.at[0][j][e] = values[e] * params.scale;
  }
  store_by_vectors(RegisterTile<T, kHead>(dq), staging, to, blockIdx.x % of_head * 64,
                   params.queries, params.qk_size);
}

}  // namespace ok
