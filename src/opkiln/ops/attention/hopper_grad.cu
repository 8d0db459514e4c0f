// The gradients of FlashAttention on sm_90, in one pass of five products.
//
// A block keeps 128 keys and values, 64 for each of two warpgroups, while queries go by. It holds
// the scores transposed, so that the weights and their slopes feed dv and dk from registers. dq
// sums over all blocks: the copy engine adds each one's share to floats in global memory, in
// whatever order they come. So unlike flash_grad.cu, this does not repeat bit for bit.
#include "warpgroups.cuh"

namespace ok {

constexpr int kOwnKeys = 128, kMathWarps = 8;

// A step's dq is two squares of 64 x 64, one for each warpgroup: side by side for a head of 128,
// and one above the other for 64. It stays in the order of the registers until it is complete.
struct QueryGradient {
  Vector<float, 4> at[kMathWarps][8][kWarp];
};
template <class P> constexpr int kQueriesOfStep = 2 * 64 * 64 / P::kHead;

// Blocks take `together` sets of heads at a time, whose data then shares the L2 cache, and among
// those the first keys first, since under a causal mask they have the most work.
template <int kStages, class P>
__global__ void __launch_bounds__(384, 1)
    attention_hopper_grad(const __grid_constant__ Mapped q, const __grid_constant__ Mapped k,
                          const __grid_constant__ Mapped v, const __grid_constant__ Mapped grad,
                          P p, QueryGradient* dq, u32 together) {
  using T = typename P::Stored;
  constexpr int kStep = kQueriesOfStep<P>;
  struct Shared {
    Slabs<T, kOwnKeys, P::kHead> k, v;
    Slabs<T, kStep, P::kHead> q[kStages], grad[kStages];
    Slabs<T, kOwnKeys, kStep> slopes[2];
    QueryGradient dq;
    Notes<float> notes[kStages][kStep / 64];
    Handover<kStages> queries;
    Barrier has_keys;
  };
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  int warp = __shfl_sync(0xffffffff, threadIdx.x / kWarp, 0), group = warp / 4;

  if (threadIdx.x == 0) {
    shared.queries.initialize(3, kMathWarps);
    shared.has_keys.initialize(1);
    publish_barriers();
  }
  __syncthreads();

  u32 tiles = ceil_div(p.keys, kOwnKeys), before = blockIdx.x / (tiles * together) * together;
  u32 sets = smaller(together, u32(p.outer.count) - before), within = blockIdx.x - before * tiles;
  u32 number = before + within % sets, members = p.inner.count;
  int top = within / sets * kOwnKeys, begin = p.first_query(top);

  Ring<kStages> ring;
  if (group == 2) {
    give_up_registers<24>();
    if (threadIdx.x % kWarp) return;
    // A warp for each tensor, since one thread's registers cannot hold the places of them all.
    auto stream = [&](u32 bytes, auto fill) {
#pragma unroll 1
      for (u32 member = 0; member < members; ++member) {
        auto h = p.head(number, member);
#pragma unroll 1
        for (int query = begin; query < p.queries; query += kStep, ring.advance()) {
          Barrier& filled = shared.queries.claim(ring);
          filled.expect(bytes);
          fill(h, query, filled);
        }
      }
    };
    if (warp % 4 == 0) {
      auto h = p.head(number, 0);
      shared.has_keys.expect(sizeof(shared.k) + sizeof(shared.v));
      shared.k.fetch(k, shared.has_keys, h.k.data - p.first.k.data, top);
      shared.v.fetch(v, shared.has_keys, h.v.data - p.first.v.data, top);
    } else if (warp % 4 == 1) {
      stream(sizeof(shared.q[0]), [&](const auto& h, int query, Barrier& filled) {
        shared.q[ring.stage].fetch(q, filled, h.q.data - p.first.q.data, query);
      });
    } else if (warp % 4 == 2) {
      stream(sizeof(shared.grad[0]), [&](const auto& h, int query, Barrier& filled) {
        shared.grad[ring.stage].fetch(grad, filled, h.grad.data - p.first.grad.data, query);
      });
    } else {
      stream(sizeof(shared.notes[0]), [&](const auto& h, int query, Barrier& filled) {
        fetch_bytes(shared.notes[ring.stage], filled, h.notes(query), sizeof(shared.notes[0]));
      });
    }
  } else {
    take_registers<240>();
    int own = top + 16 * warp, lane = threadIdx.x % kWarp, turn = 0;
    Sums<16, P::kHead> dk, dv;
    settle(dk), settle(dv);
    shared.has_keys.wait(0);
    for (u32 member = 0; member < members; ++member) {
      float bias[2];
      for (int r = 0; r < 2; ++r)
        bias[r] = scored(p, p.head(number, member), 0, 0, own + dk.row(r));
      QueryGradient* dq_of_head =
          dq + (i64(number) * members + member) * ceil_div(p.queries, kStep);

      for (int query = begin; query < p.queries; query += kStep, turn ^= 1) {
        const Notes<float>* notes = shared.notes[ring.stage];
        Sums<16, kStep> weights, slopes;
        shared.queries.wait(ring);
        start_compare(weights, shared.k, group, shared.q[ring.stage]);
        start_compare(slopes, shared.v, group, shared.grad[ring.stage]);

        wait_for_products<1>();
        settle(weights);
        weights.each([&](float& x, int r, int c) {
          if constexpr (P::kScoring != Scoring::kRaw) x = fmaf(x, p.scale, bias[r]);
          x = noted_weight(p, notes[c / 16], weights.column(c % 16), x);
        });
        if (top + kOwnKeys > p.keys_seen(query)) {
          weights.each([&](float& x, int r, int c) {
            x = own + weights.row(r) < p.keys_seen(query + weights.column(c)) ? x : 0;
          });
        }
        start_blend(dv, Rounded<T, kStep>(weights), shared.grad[ring.stage]);

        wait_for_products<1>();
        settle(slopes);
        slopes.each([&](float& x, int r, int c) {
          x = weights(r, c) * (x - notes[c / 16].mean[slopes.column(c % 16)]);
        });
        Rounded<T, kStep> rounded(slopes);
#pragma unroll
        for (int j = 0; j < kStep / 64; ++j) rounded.put(j, shared.slopes[turn].at[j]);
        publish_to_copy_engine();
        sync_at<kMathWarps * kWarp>(1);  // dq needs the slopes of both warpgroups

        Sums<16, 64> square;
        auto& of_queries = shared.slopes[turn].at[kStep > 64 ? group : 0];
        auto& of_columns = shared.k.at[kStep > 64 ? 0 : group];
        begin_products();
#pragma unroll
        for (int step = 0; step < kOwnKeys / 16; ++step) {
          wgmma<T, 64, false, false>(square.at[0][0], of_queries.template descriptor<false>(step),
                                     of_columns.template descriptor<false>(step), step > 0);
        }
        commit_products();
        start_blend(dk, rounded, shared.q[ring.stage]);

        if (lane == 0) wait_for_stores<0>();
        __syncwarp();
        wait_for_products<1>();
        settle(square);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          float* four = square.at[0][j];
          shared.dq.at[warp][j][lane] =
              Vector<float, 4>::pack({four[0], four[1], four[2], four[3]});
        }
        publish_to_copy_engine();
        __syncwarp();
        if (lane == 0) {
          float* to = reinterpret_cast<float*>(dq_of_head[query / kStep].at[warp]);
          store_adding(to, shared.dq.at[warp], sizeof(shared.dq.at[0]));
        }
        wait_for_products<0>();
        settle(dk), settle(dv);
        shared.queries.release(ring);
      }
    }

    // Both warpgroups have finished with v, which leaves its place for the way out.
    auto h = p.head(number, 0);
    dk.each([&](float& x, int, int) { x *= p.scale; });
    Rounded<T, P::kHead>(dv).store(shared.v.at[0], h.dv, top, p.keys, p.width);
    Rounded<T, P::kHead>(dk).store(shared.v.at[0], h.dk, top, p.keys, p.depth);
    if (lane == 0) wait_for_stores<0>();
  }
}

// A block for each step of queries, with the same two warpgroups.
template <class P>
__global__ void attention_round_dq(P p, const QueryGradient* dq) {
  using T = typename P::Stored;
  constexpr int kStep = kQueriesOfStep<P>;
  __shared__ Slab<T, 16 * kMathWarps> staging;
  int warp = threadIdx.x / kWarp, beside = kStep > 64 ? 0 : warp / 4 * 64;
  Sums<16, 64> square;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    auto values = Vector<float, 4>(dq[blockIdx.x].at[warp][j][threadIdx.x % kWarp]).unpack();
#pragma unroll
    for (int e = 0; e < 4; ++e) square.at[0][j][e] = values[e] * p.scale;
  }
  u32 steps = ceil_div(p.queries, kStep);
  Matrix<T> to = p.head(blockIdx.x / steps).dq;
  to.data += beside;
  int first = int(blockIdx.x % steps) * kStep - beside;
  Rounded<T, 64>(square).store(staging, to, first, p.queries, p.depth - beside);
}

}  // namespace ok
