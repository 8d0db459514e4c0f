// FlashAttention on sm_90, where the exponentials hide behind the products.
//
// The producer warpgroup has a warp for the schedule and Q, one for K and V, and two for the mask.
// Each consumer warpgroup owns 64 queries. As in FlashAttention-3, two things overlap. Within a
// warpgroup, S = Q K^T for this block of keys is issued together with O += P V for the block
// before, and the softmax of S runs while P V is still in flight. Between warpgroups ("ping-pong"),
// named barriers make them issue in turn, so that one uses the tensor cores while another computes
// exponentials.
//
// The kernel is persistent. If there is room for two tiles of Q, one tile's O is stored while the
// next tile's first S is computed.
#include "sm90/epilogue.cuh"

#include "hopper_schedule.cuh"
#include "shared_memory.cuh"

namespace ok {

template <int kGroups, int kKeysOfStep, int kQueryStages, class Params>
struct ForwardMemory {
  static constexpr int kConsumers = kGroups, kHeight = 64 * kGroups, kStep = kKeysOfStep;
  static constexpr int kStages = 2, kTileStages = 4;
  using Tile = QueryTile<Params, kHeight, kStep>;

  HeadTile<Params, kHeight> q[kQueryStages];
  HeadTile<Params, kStep> k[kStages], v[kStages];
  Box<typename Params::Stored, kHeight> staging;
  MaskTileOf<Params, 64, kStep> masks[kConsumers];
  Tile tiles[kTileStages];
  Pipeline<kTileStages> tile_pipeline;
  Pipeline<kQueryStages> q_pipeline;
  Pipeline<kStages> k_pipeline, v_pipeline;

  OK_INLINE void init() {
    tile_pipeline.init(1, 4 * kConsumers + 1 + Params::kMasks * kMaskWarps);
    q_pipeline.init(1, 4 * kConsumers);
    k_pipeline.init(1, 4 * kConsumers);
    v_pipeline.init(1, 4 * kConsumers);
    for (auto& mask : masks) mask.init();
    fence_mbarrier_init();
  }

  OK_INLINE void schedule(const Params& params, Sections sections, const TmaTensor<i64>& of_q) {
    PipelineState<kTileStages> state;
    PipelineState<kQueryStages> q_state;
#pragma unroll 1
    for (u32 round = 0; item_of_round(round) < sections.items(); ++round) {
      u32 head, number;
      sections.locate(item_of_round(round), head, number);
      Mbarrier& described = tile_pipeline.producer_acquire(state);
      Tile& tile = tiles[state.stage];
      tile.describe(params, head, number);
      if (threadIdx.x % kWarp == 0) {
        described.arrive();
        Mbarrier& full = q_pipeline.producer_acquire(q_state);
        full.arrive_and_expect(sizeof(q[0]));
        q[q_state.stage].load(of_q, full, tile.offsets[Params::kQ], number * kHeight);
      }
      __syncwarp();
      state.advance();
      q_state.advance();
    }
  }

  // The other producers call work(tile) for each tile that the scheduler describes.
  template <class Work>
  OK_INLINE void follow(u32 items, Work work) {
    PipelineState<kTileStages> state;
#pragma unroll 1
    for (u32 round = 0; item_of_round(round) < items; ++round) {
      tile_pipeline.consumer_wait(state);
      work(tiles[state.stage]);
      tile_pipeline.consumer_release_and_advance(state);
    }
  }

  // V is a step behind K, as the consumers need them.
  OK_INLINE void stream_keys(const Params& params, u32 items, const TmaTensor<i64>& of_k,
                             const TmaTensor<i64>& of_v) {
    PipelineState<kStages> k_state, v_state;
    follow(items, [&](const Tile& tile) {
#pragma unroll 1
      for (int step = 0; step <= tile.steps; ++step) {
        if (step < tile.steps) {
          load_keys(params, k[k_state.stage], k_pipeline.producer_acquire(k_state), of_k,
                    params.first.k, tile.offsets[Params::kK], tile.key(params, step), tile.keys,
                    params.qk_size);
          k_state.advance();
        }
        if (step > 0) {
          load_keys(params, v[v_state.stage], v_pipeline.producer_acquire(v_state), of_v,
                    params.first.v, tile.offsets[Params::kV], tile.key(params, step - 1), tile.keys,
                    params.v_size);
          v_state.advance();
        }
      }
    });
  }

  OK_INLINE void stream_masks(const Params& params, u32 items) {
    u32 phases = 0;  // a bit for each consumer
    follow(items, [&](const Tile& tile) {
#pragma unroll 1
      for (int turn = 0; turn < tile.steps * kConsumers; ++turn) {
        int step = u32(turn) / kConsumers, group = u32(turn) % kConsumers;
        if (step >= tile.steps_of(params, group) || !tile.is_mixed(params, step)) continue;
        masks[group].load(params, tile.head(params).mask, tile.first_query + 64 * group,
                          tile.key(params, step), {0, phases >> group & 1});
        phases ^= 1 << group;
      }
    });
  }
};

template <u32 kSharedBytes, int kConsumers, int kStep, int kQueryStages, class Params>
__global__ void __launch_bounds__(kWarpgroup*(kConsumers + 1), 1)
    attention_hopper(const __grid_constant__ TmaTensor<i64> q,
                     const __grid_constant__ TmaTensor<i64> k,
                     const __grid_constant__ TmaTensor<i64> v,
                     const __grid_constant__ Params params, Sections sections) {
  using T = typename Params::Stored;
  using Shared = ForwardMemory<kConsumers, kStep, kQueryStages, Params>;
  constexpr int kHead = Params::kHead;
  static_assert(kConsumers >= 2, "ping-pong takes two warpgroups or more");
  // The producers keep as few registers as they can, and the consumers share the rest.
  constexpr int kProducerRegisters = kConsumers > 2 ? 32 : (kStep + kHead > 288) ? 24 : 40;
  constexpr int kLaunchRegisters = 512 / (kConsumers + 1) / 8 * 8;
  constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;
  auto& shared = dynamic_shared<Shared, kSharedBytes>();
  int warp = uniform_warp_index(), group = warp / 4;

  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == kWarp) {
    q.map.prefetch();
    k.map.prefetch();
    v.map.prefetch();
  }
  __syncthreads();
  wait_for_previous_grid();

  if (group == kConsumers) {
    // Producers.
    decrease_registers<kProducerRegisters>();
    if (warp % 4 == 0) {
      shared.schedule(params, sections, q);
    } else if (warp % 4 == 1) {
      shared.stream_keys(params, sections.items(), k, v);
    } else if constexpr (Params::kMasks) {
      shared.stream_masks(params, sections.items());
    }
    return;
  }

  // Consumers. The last one starts the ping-pong by giving the first its turn.
  increase_registers<kConsumerRegisters>();
  auto wait_for_turn = [&] { named_barrier_sync<2 * kWarpgroup>(1 + group); };
  auto pass_turn = [&] { named_barrier_arrive<2 * kWarpgroup>(1 + (group + 1) % kConsumers); };
  if (group == kConsumers - 1) pass_turn();
  PipelineState<Shared::kTileStages> tile_state;
  PipelineState<kQueryStages> q_state;
  PipelineState<Shared::kStages> k_state, v_state;
  PipelineState<1> mask_state;

  // The epilogue of a tile is put off until the next tile has started.
  Accumulator<16, kHead> o;
  OnlineSoftmax<16> softmax;
  auto store_previous_tile = [&] {
    int stage = (tile_state.stage + Shared::kTileStages - 1) % Shared::kTileStages;
    auto h = shared.tiles[stage].head(params);
    int first_query = shared.tiles[stage].first_query;
    softmax.normalize(params, h, first_query + 16 * warp, o);
    store_by_vectors(RegisterTile<T, kHead>(o), shared.staging, h.out, first_query, params.queries,
                     params.v_size);
    __syncwarp();
    shared.tile_pipeline.consumer_release(stage);
  };

  for (u32 round = 0; item_of_round(round) < sections.items(); ++round, tile_state.advance()) {
    shared.tile_pipeline.consumer_wait(tile_state);
    const auto& tile = shared.tiles[tile_state.stage];
    int group_query = uniform(tile.first_query) + 64 * group,
        warp_query = group_query + warp % 4 * 16;
    int steps = uniform(tile.steps_of(params, group)), first_key = uniform(tile.key(params, 0));
    auto band = params.band(uniform(tile.keys));
    Accumulator<16, kStep> s;

    auto start_qk = [&] {
      start_gemm_ss<kHead, true, true>(s, shared.q[q_state.stage], 64 * group,
                                       shared.k[k_state.stage]);
    };
    auto scale_and_mask = [&](int step, int key) {
      if constexpr (Params::kMasks) {
        if (uniform(tile.is_mixed(params, step))) {
          auto& mask = shared.masks[group];
          u32 corner = u64(tile.head(params).mask.row(group_query) + key);
          mask.pipeline.consumer_wait(mask_state);
          s.each([&](float& x, int r, int c) {
            x = score(params, x, mask.row(params, corner, warp % 4 * 16 + s.row(r))[s.column(c)]);
          });
          return mask.pipeline.consumer_release_and_advance(mask_state);
        }
      }
      s.each([&](float& x, int, int) { x = score(params, x); });
    };
    // Turns S into P, and releases the tiles that S came from.
    auto compute_p = [&](int step) {
      int key = Params::kMasks ? uniform(tile.key(params, step)) : first_key + step * kStep;
      fence_operands(s);
      if (step + 1 == steps) shared.q_pipeline.consumer_release_and_advance(q_state);
      shared.k_pipeline.consumer_release_and_advance(k_state);
      scale_and_mask(step, key);
      if (!band.holds(group_query, 64, key, kStep)) mask_edge(band, s, warp_query, key);
      softmax.exponentiate(params, s);
      if constexpr (Params::kDrops)
        for_each_dropped<false>(tile.dropout, s, warp_query, key, [](float& p) { p = 0; });
      fence_operands(s);
      // Placed here, this branch keeps ptxas from moving the wait for P V before the softmax.
      if (step + 1 < steps) shared.k_pipeline.consumer_wait(k_state);
    };
    auto start_pv = [&](const RegisterTile<T, kStep>& p) {
      shared.v_pipeline.consumer_wait(v_state);
      start_gemm_rs(o, p, shared.v[v_state.stage]);
    };
    auto finish_pv = [&] {
      wgmma_wait<0>();
      fence_operands(o);
      shared.v_pipeline.consumer_release_and_advance(v_state);
    };

    // Prologue: the first S and P.
    if (kQueryStages == 1 && round > 0) store_previous_tile();
    shared.q_pipeline.consumer_wait(q_state);
    shared.k_pipeline.consumer_wait(k_state);
    wait_for_turn();
    start_qk();
    pass_turn();
    if (kQueryStages > 1 && round > 0) store_previous_tile();
    o = {};
    softmax = {};
    wgmma_wait<0>();
    compute_p(0);
    fence_operands(o);
    RegisterTile<T, kStep> p(s);

    // Mainloop: this block's S and P, beside the previous block's P V.
    for (int step = 1; step < steps; ++step) {
      wait_for_turn();
      start_qk();
      start_pv(p);
      pass_turn();
      wgmma_wait<1>();
      compute_p(step);
      finish_pv();
      // O needs rescaling only if the maximum of one of this warp's 16 rows has grown, which is
      // rare after the first blocks. For heads over 64, testing costs less than rescaling.
      if (kHead <= 64 || softmax.has_new_max()) softmax.rescale(o);
      fence_operands(o);
      p = RegisterTile<T, kStep>(s);
    }
    start_pv(p);
    finish_pv();

    // Later warpgroups may see more keys. This one only releases those stages.
#pragma unroll 1
    for (int step = steps; step < uniform(tile.steps); ++step) {
      wait_for_turn();
      pass_turn();
      shared.k_pipeline.consumer_wait(k_state);
      shared.k_pipeline.consumer_release_and_advance(k_state);
      shared.v_pipeline.consumer_wait(v_state);
      shared.v_pipeline.consumer_release_and_advance(v_state);
    }
  }
  store_previous_tile();
  if (group == 0) wait_for_turn();  // No named barrier may be left half full.
}

}  // namespace ok
