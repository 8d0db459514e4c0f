// FlashAttention on sm_90, where the exponentials hide behind the products.
//
// One warpgroup feeds the block: it has a warp each for q, k, v and a mask of the keys. The others
// own 64 queries each. They start the next scores together with the blend of the last weights, and
// work on those scores while the blend runs. They also take turns to start, so that the tensor
// cores serve one while another is at its softmax. A block stays for many tiles, and if it has room
// for two of q, a tile's result leaves while the next one's first scores are computed.
#include "warpgroups.cuh"

namespace ok {

// Calls work(head, first query) for each of this block's tiles. Under a causal mask, the nth tile
// from the end can be `paired` with the nth from the start: all such pairs take the same time.
template <class P, class Work>
OK_INLINE void for_each_tile(const P& p, int height, u32 paired, Work work) {
  u32 tiles = ceil_div(p.queries, height), items = (tiles + paired) >> paired;
  for (u32 at = blockIdx.x << paired; at < u32(p.heads()) * items << paired;) {
    u32 item = at >> paired, nth = item % items, is_second = at & paired;
    if (!is_second || 2 * nth + 1 < tiles)
      work(item / items, int(is_second ? nth : tiles - 1 - nth) * height);
    at = is_second < paired ? at + 1 : (item + gridDim.x) << paired;
  }
}

template <int kGroups, int kStep, int kStages, int kQueryStages, class P>
__global__ void __launch_bounds__(128 * (kGroups + 1), 1)
    attention_hopper(const __grid_constant__ Mapped q, const __grid_constant__ Mapped k,
                     const __grid_constant__ Mapped v, P p, u32 paired) {
  using T = typename P::Stored;
  constexpr int kHeight = 64 * kGroups;
  constexpr bool kMasks = P::kScoring == Scoring::kKeyMask;
  // The feeders keep as few registers as they can, and the groups share the rest.
  constexpr int kOfFeeders = kGroups > 2 ? 32 : (kStep + P::kHead > 256) ? 24 : 40;
  constexpr int kAtLaunch = 512 / (kGroups + 1) / 8 * 8;
  constexpr int kOfGroups = (kAtLaunch * (kGroups + 1) - kOfFeeders) / kGroups / 8 * 8;
  struct Shared {
    Slabs<T, kHeight, P::kHead> q[kQueryStages];
    Slabs<T, kStep, P::kHead> k[kStages], v[kStages];
    Slab<T, kHeight> staging;
    float bias[kStages][kStep];
    Handover<kQueryStages> queries;
    Handover<kStages> keys, values;
  };
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  int warp = __shfl_sync(0xffffffff, threadIdx.x / kWarp, 0), group = warp / 4;

  if (threadIdx.x == 0) {
    q.map.prefetch(), k.map.prefetch(), v.map.prefetch();
    shared.queries.initialize(1, 4 * kGroups);
    shared.keys.initialize(kMasks ? 1 + kWarp : 1, 4 * kGroups);
    shared.values.initialize(1, 4 * kGroups);
    publish_barriers();
  }
  __syncthreads();

  Ring<kQueryStages> of_q;
  Ring<kStages> of_k, of_v;
  if (group == kGroups) {
    give_up_registers<kOfFeeders>();
    // Calls fill(head, first key, stage, barrier) for each step, once its stage is free.
    auto stream = [&](Handover<kStages>& handover, auto fill) {
      for_each_tile(p, kHeight, paired, [&](u32 number, int first) {
        auto h = p.head(number);
#pragma unroll 1
        for (int key = 0; key < p.keys_seen(first + kHeight - 1); key += kStep, of_k.advance())
          fill(h, key, of_k.stage, handover.claim(of_k));
      });
    };
    if (threadIdx.x % 128 == 0) {
      for_each_tile(p, kHeight, paired, [&](u32 number, int first) {
        i64 offset = p.head(number).q.data - p.first.q.data;
        Barrier& filled = shared.queries.claim(of_q);
        filled.expect(sizeof(shared.q[0]));
        shared.q[of_q.stage].fetch(q, filled, offset, first);
        of_q.advance();
      });
    } else if (threadIdx.x % 128 == kWarp) {
      stream(shared.keys, [&](const auto& h, int key, int stage, Barrier& filled) {
        filled.expect(sizeof(shared.k[0]));
        shared.k[stage].fetch(k, filled, h.k.data - p.first.k.data, key);
      });
    } else if (threadIdx.x % 128 == 2 * kWarp) {
      stream(shared.values, [&](const auto& h, int key, int stage, Barrier& filled) {
        filled.expect(sizeof(shared.v[0]));
        shared.v[stage].fetch(v, filled, h.v.data - p.first.v.data, key);
      });
    } else if (kMasks && warp % 4 == 3) {
      stream(shared.keys, [&](const auto& h, int key, int stage, Barrier& filled) {
#pragma unroll 2
        for (int j = threadIdx.x % kWarp; j < kStep; j += kWarp)
          shared.bias[stage][j] = p.bias(h.mask.data, smaller(key + j, p.keys - 1));
        filled.arrive_in<1>(0);
      });
    }
  } else {
    take_registers<kOfGroups>();
    auto wait_for_turn = [&] { sync_at<256>(1 + group); };
    auto pass_turn = [&] { arrive_at<256>(1 + (group + 1) % kGroups); };
    if (group == kGroups - 1) pass_turn();

    Sums<16, P::kHead> result;
    RunningSoftmax<16> softmax;
    u32 done_number = 0;  // the tile whose result is still here
    int done_first = -1;
    auto deliver = [&] {
      if (done_first < 0) return;
      auto h = p.head(done_number);
      softmax.conclude(p, h, done_first + 16 * warp, result);
      Rounded<T, P::kHead>(result).store(shared.staging, h.out, done_first, p.queries, p.width);
    };

    for_each_tile(p, kHeight, paired, [&](u32 number, int first) {
      int own = first + 16 * warp, top = first + 64 * group;
      int end = top < p.queries ? p.keys_seen(top + 63) : 1;
      Sums<16, kStep> s;

      auto start_scores = [&] {
        start_compare(s, shared.q[of_q.stage], group, shared.k[of_k.stage]);
      };
      auto weigh = [&](int key) {
        settle(s);
        if (key + kStep >= end) shared.queries.release(of_q);
        if constexpr (P::kScoring != Scoring::kRaw) {
          s.each([&](float& x, int, int c) {
            x = fmaf(x, p.scale, kMasks ? shared.bias[of_k.stage][s.column(c)] : 0);
          });
        }
        shared.keys.release(of_k);
        if (key + kStep > p.keys_seen(top)) hide_unseen(p, s, own, key);
        softmax.weigh(p, s);
        settle(s);
        // Just here, this branch keeps ptxas from moving the wait for the blend before the softmax.
        if (key + kStep < end) shared.keys.wait(of_k);
      };
      auto start_result = [&](const Rounded<T, kStep>& weights) {
        shared.values.wait(of_v);
        start_blend(result, weights, shared.v[of_v.stage]);
      };
      auto finish_result = [&] {
        wait_for_products<0>();
        settle(result);
        shared.values.release(of_v);
      };

      if (kQueryStages == 1) deliver();
      shared.queries.wait(of_q), shared.keys.wait(of_k);
      wait_for_turn(), start_scores(), pass_turn();
      if (kQueryStages > 1) deliver();
      result = {}, softmax = {};
      wait_for_products<0>();
      weigh(0);
      settle(result);
      Rounded<T, kStep> weights(s);
      int key = kStep;
      for (; key < end; key += kStep) {
        wait_for_turn();
        start_scores(), start_result(weights);
        pass_turn();
        wait_for_products<1>();
        weigh(key);
        finish_result();
        // Once many keys have gone by, a warp's 16 tops seldom rise. Asking pays on wide rows.
        if (P::kHead == 64 || softmax.has_risen()) softmax.rescale(result);
        settle(result);
        weights = Rounded<T, kStep>(s);
      }
      start_result(weights);
      finish_result();
      // The groups below may see more keys. This one lets those go by.
      for (; key < p.keys_seen(first + kHeight - 1); key += kStep) {
        wait_for_turn(), pass_turn();
        shared.keys.wait(of_k), shared.keys.release(of_k);
        shared.values.wait(of_v), shared.values.release(of_v);
      }
      done_number = number, done_first = first;
    });
    deliver();
    if (group == 0) wait_for_turn();  // leave no barrier half full
  }
}

}  // namespace ok
