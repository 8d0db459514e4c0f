// FlashAttention on sm_90, where the exponentials hide behind the products.
//
// The producer warpgroup has a warp each for Q, K, V and a mask of the keys. Each consumer
// warpgroup owns 64 queries. As in FlashAttention-3, two things overlap. Within a warpgroup,
// S = Q K^T for this block of keys is issued together with O += P V for the block before, and the
// softmax of S runs while P V is still in flight. Between warpgroups ("ping-pong"), named barriers
// make them issue in turn, so that one uses the tensor cores while another computes exponentials.
//
// The kernel is persistent. If there is room for two tiles of Q, one tile's O is stored while the
// next tile's first S is computed.
#include "sm90/epilogue.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scheduler.cuh"

#include "shared_memory.cuh"
#include "softmax.cuh"

namespace ok {

// Calls work(head, first query) for each of this block's tiles. Under a causal mask, the nth tile
// from the end can be `paired` with the nth from the start: all such pairs take the same time.
template <class Params, class Work>
OK_INLINE void for_each_tile(const Params& params, int height, u32 paired, Work work) {
  u32 tiles = ceil_div(params.queries, height), items = (tiles + paired) >> paired;
  for_each_item(u32(params.heads()) * items, paired, [&](u32 item, u32 is_second) {
    u32 nth = item % items;
    if (!is_second || 2 * nth + 1 < tiles)
      work(item / items, int(is_second ? nth : tiles - 1 - nth) * height);
  });
}

template <u32 kSharedBytes, int kConsumers, int kStep, int kStages, int kQueryStages, class Params>
__global__ void __launch_bounds__(kWarpgroup*(kConsumers + 1), 1)
    attention_hopper(const __grid_constant__ TmaTensor<i64> q,
                     const __grid_constant__ TmaTensor<i64> k,
                     const __grid_constant__ TmaTensor<i64> v, Params params, u32 paired) {
  using T = typename Params::Stored;
  constexpr int kHeight = 64 * kConsumers, kHead = Params::kHead;
  constexpr bool kMasksKeys = Params::kScoring == Scoring::kKeyMask;
  static_assert(Params::kScoring != Scoring::kFullMask, "a mask must be the same for all queries");
  static_assert(kConsumers >= 2, "ping-pong takes two warpgroups or more");
  // The producers keep as few registers as they can, and the consumers share the rest.
  constexpr int kProducerRegisters = kConsumers > 2 ? 32 : (kStep + kHead > 256) ? 24 : 40;
  constexpr int kLaunchRegisters = 512 / (kConsumers + 1) / 8 * 8;
  constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;
  struct Shared {
    SharedTile<T, kHeight, kHead> q[kQueryStages];
    SharedTile<T, kStep, kHead> k[kStages], v[kStages];
    Box<T, kHeight> staging;
    float bias[kStages][kStep];
    Pipeline<kQueryStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();
  int warp = uniform_warp_index(), group = warp / 4;

  // Set up. The mask travels with K, so its warp is one more producer of that pipeline.
  if (threadIdx.x == 0) {
    q.map.prefetch();
    k.map.prefetch();
    v.map.prefetch();
    shared.q_pipeline.init(1, 4 * kConsumers);
    shared.k_pipeline.init(kMasksKeys ? 1 + kWarp : 1, 4 * kConsumers);
    shared.v_pipeline.init(1, 4 * kConsumers);
    fence_mbarrier_init();
  }
  __syncthreads();

  PipelineState<kQueryStages> q_state;
  PipelineState<kStages> k_state, v_state;
  if (group == kConsumers) {
    // Producers.
    decrease_registers<kProducerRegisters>();
    // Calls fill(head, first key, stage, mbarrier) for each block of keys, once its stage is empty.
    auto stream = [&](Pipeline<kStages>& pipeline, auto fill) {
      for_each_tile(params, kHeight, paired, [&](u32 head, int first_query) {
        auto h = params.head(head);
        int end = params.keys_seen(first_query + kHeight - 1);
#pragma unroll 1
        for (int key = 0; key < end; key += kStep, k_state.advance())
          fill(h, key, k_state.stage, pipeline.producer_acquire(k_state));
      });
    };
    if (threadIdx.x % kWarpgroup == 0) {
      for_each_tile(params, kHeight, paired, [&](u32 head, int first_query) {
        i64 offset = params.head(head).q.data - params.first.q.data;
        Mbarrier& full = shared.q_pipeline.producer_acquire(q_state);
        full.arrive_and_expect(sizeof(shared.q[0]));
        shared.q[q_state.stage].load(q, full, offset, first_query);
        q_state.advance();
      });
    } else if (threadIdx.x % kWarpgroup == kWarp) {
      stream(shared.k_pipeline, [&](const auto& h, int key, int stage, Mbarrier& full) {
        full.arrive_and_expect(sizeof(shared.k[0]));
        shared.k[stage].load(k, full, i64(h.k.data - params.first.k.data), key);
      });
    } else if (threadIdx.x % kWarpgroup == 2 * kWarp) {
      stream(shared.v_pipeline, [&](const auto& h, int key, int stage, Mbarrier& full) {
        full.arrive_and_expect(sizeof(shared.v[0]));
        shared.v[stage].load(v, full, i64(h.v.data - params.first.v.data), key);
      });
    } else if (kMasksKeys && warp % 4 == 3) {
      stream(shared.k_pipeline, [&](const auto& h, int key, int stage, Mbarrier& full) {
#pragma unroll 2
        for (int j = threadIdx.x % kWarp; j < kStep; j += kWarp)
          shared.bias[stage][j] = params.bias(h.mask.data, smaller(key + j, params.keys - 1));
        full.arrive();
      });
    }
  } else {
    // Consumers. The last one starts the ping-pong by giving the first its turn.
    increase_registers<kConsumerRegisters>();
    auto wait_for_turn = [&] { named_barrier_sync<2 * kWarpgroup>(1 + group); };
    auto pass_turn = [&] { named_barrier_arrive<2 * kWarpgroup>(1 + (group + 1) % kConsumers); };
    if (group == kConsumers - 1) pass_turn();

    // The epilogue of a tile is put off until the next tile has started.
    Accumulator<16, kHead> o;
    OnlineSoftmax<16> softmax;
    u32 finished_head = 0;
    int finished_query = -1;
    auto store_finished_tile = [&] {
      if (finished_query < 0) return;
      auto h = params.head(finished_head);
      softmax.normalize(params, h, finished_query + 16 * warp, o);
      store_by_vectors(RegisterTile<T, kHead>(o), shared.staging, h.out, finished_query,
                       params.queries, params.v_size);
    };

    for_each_tile(params, kHeight, paired, [&](u32 head, int first_query) {
      int warp_query = first_query + 16 * warp, group_query = first_query + 64 * group;
      int end = group_query < params.queries ? params.keys_seen(group_query + 63) : 1;
      Accumulator<16, kStep> s;

      auto start_qk = [&] {
        start_gemm_ss<kHead, true, true>(s, shared.q[q_state.stage], 64 * group,
                                         shared.k[k_state.stage]);
      };
      // Turns S into P, and releases the tiles that S came from.
      auto compute_p = [&](int key) {
        fence_operands(s);
        if (key + kStep >= end) shared.q_pipeline.consumer_release_and_advance(q_state);
        if constexpr (Params::kScoring != Scoring::kRaw) {
          s.each([&](float& x, int, int c) {
            x = fmaf(x, params.scale, kMasksKeys ? shared.bias[k_state.stage][s.column(c)] : 0);
          });
        }
        shared.k_pipeline.consumer_release_and_advance(k_state);
        if (key + kStep > params.keys_seen(group_query)) mask_edge(params, s, warp_query, key);
        softmax.exponentiate(params, s);
        fence_operands(s);
        // Placed here, this branch keeps ptxas from moving the wait for P V before the softmax.
        if (key + kStep < end) shared.k_pipeline.consumer_wait(k_state);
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
      if (kQueryStages == 1) store_finished_tile();
      shared.q_pipeline.consumer_wait(q_state);
      shared.k_pipeline.consumer_wait(k_state);
      wait_for_turn();
      start_qk();
      pass_turn();
      if (kQueryStages > 1) store_finished_tile();
      o = {};
      softmax = {};
      wgmma_wait<0>();
      compute_p(0);
      fence_operands(o);
      RegisterTile<T, kStep> p(s);

      // Mainloop: this block's S and P, beside the previous block's P V.
      int key = kStep;
      for (; key < end; key += kStep) {
        wait_for_turn();
        start_qk();
        start_pv(p);
        pass_turn();
        wgmma_wait<1>();
        compute_p(key);
        finish_pv();
        // O needs rescaling only if the maximum of one of this warp's 16 rows has grown, which is
        // rare after the first blocks. For heads over 64, testing costs less than rescaling.
        if (kHead == 64 || softmax.has_new_max()) softmax.rescale(o);
        fence_operands(o);
        p = RegisterTile<T, kStep>(s);
      }
      start_pv(p);
      finish_pv();

      // Under a causal mask, later warpgroups see more keys. This one only releases those stages.
      for (; key < params.keys_seen(first_query + kHeight - 1); key += kStep) {
        wait_for_turn();
        pass_turn();
        shared.k_pipeline.consumer_wait(k_state);
        shared.k_pipeline.consumer_release_and_advance(k_state);
        shared.v_pipeline.consumer_wait(v_state);
        shared.v_pipeline.consumer_release_and_advance(v_state);
      }
      finished_head = head;
      finished_query = first_query;
    });
    store_finished_tile();
    if (group == 0) wait_for_turn();  // No named barrier may be left half full.
  }
}

}  // namespace ok
