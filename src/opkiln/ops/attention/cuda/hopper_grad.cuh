// What the two Hopper gradients share. A block keeps some rows of K and V while Q and dO stream by.
//
// dQ sums over all blocks: each adds its share to floats in global memory, in whatever order they
// come. So unlike flash_grad.cu, these kernels do not repeat bit for bit.
#pragma once
#include "sm90/epilogue.cuh"
#include "sm90/pipeline.cuh"

#include "shared_memory.cuh"
#include "softmax.cuh"

namespace ok {

constexpr int kConsumerWarps = 8;
template <class Params> constexpr int kOwnKeys = Params::kHead <= 128 ? 128 : 64;
template <class Params> constexpr int kQueriesOfStep = Params::kHead == 64 ? 128 : 64;

// Two 64 x 64 tiles of dQ in float32, one for each warpgroup. They lie one above the other for a
// head of 64, and else side by side. Until they are complete, they keep the accumulator's order.
struct DqSums {
  Vector<float, 4> at[kConsumerWarps][8][kWarp];
};
template <class Params> constexpr int kDqSumsOfStep = ceil_div(Params::kHead, 128);

// Returns this thread's four values in columns 8 j to 8 j + 7.
OK_INLINE Vector<float, 4> four_of(const Accumulator<16, 64>& tile, int j) {
  const float* four = tile.at[0][j];
  return Vector<float, 4>::pack({four[0], four[1], four[2], four[3]});
}

// The keys that a block keeps. Blocks take `heads_together` heads of K at a time, whose data then
// shares the L2 cache. Among those the first keys go first: a causal mask gives them the most work.
struct KeyTile {
  u32 kv_head;
  int first_key;

  template <class Params>
  OK_INLINE KeyTile(const Params& params, u32 heads_together) {
    u32 tiles = ceil_div(params.keys, kOwnKeys<Params>);
    u32 before = blockIdx.x / (tiles * heads_together) * heads_together;
    u32 heads = smaller(heads_together, u32(params.outer.count) - before);
    u32 within = blockIdx.x - before * tiles;
    kv_head = before + within % heads;
    first_key = within / heads * kOwnKeys<Params>;
  }
};

// The inputs in shared memory, and the producer that loads them.
template <int kStages, class Params>
struct GradientInputs {
  using Tensor = TmaTensor<i64>;
  static constexpr int kStep = kQueriesOfStep<Params>;
  SharedTile<typename Params::Stored, kOwnKeys<Params>, Params::kHead> k, v;
  SharedTile<typename Params::Stored, kStep, Params::kHead> q[kStages], dout[kStages];
  BackwardStats<float> stats[kStages][kStep / 64];
  Pipeline<kStages> pipeline;
  Mbarrier kv_full;

  // The whole block calls this.
  OK_INLINE void init() {
    if (threadIdx.x == 0) {
      pipeline.init(3, kConsumerWarps);
      kv_full.init(1);
      fence_mbarrier_init();
    }
    __syncthreads();
  }

  // Each tensor has a warp of its own, since one thread's 24 registers cannot address them all.
  OK_INLINE void produce(int warp, const Params& params, KeyTile tile, const Tensor& of_q,
                         const Tensor& of_k, const Tensor& of_v, const Tensor& of_dout) {
    if (threadIdx.x % kWarp) return;
    PipelineState<kStages> state;
    auto stream = [&](u32 bytes, auto fill) {
#pragma unroll 1
      for (u32 member = 0; member < u32(params.inner.count); ++member) {
        auto h = params.head(tile.kv_head, member);
#pragma unroll 1
        for (int query = params.first_query(tile.first_key); query < params.queries;
             query += kStep, state.advance()) {
          Mbarrier& full = pipeline.producer_acquire(state);
          full.arrive_and_expect(bytes);
          fill(h, query, full);
        }
      }
    };
    if (warp == 0) {
      auto h = params.head(tile.kv_head, 0);
      kv_full.arrive_and_expect(sizeof(k) + sizeof(v));
      k.load(of_k, kv_full, i64(h.k.data - params.first.k.data), tile.first_key);
      v.load(of_v, kv_full, i64(h.v.data - params.first.v.data), tile.first_key);
    } else if (warp == 1) {
      stream(sizeof(q[0]), [&](const auto& h, int query, Mbarrier& full) {
        q[state.stage].load(of_q, full, i64(h.q.data - params.first.q.data), query);
      });
    } else if (warp == 2) {
      stream(sizeof(dout[0]), [&](const auto& h, int query, Mbarrier& full) {
        dout[state.stage].load(of_dout, full, i64(h.dout.data - params.first.dout.data), query);
      });
    } else {
      stream(sizeof(stats[0]), [&](const auto& h, int query, Mbarrier& full) {
        bulk_load(stats[state.stage], full, h.backward_stats_of(query), sizeof(stats[0]));
      });
    }
  }
};

// Turns K Q^T into P^T, for the warp's keys from `warp_key` on and the queries from `query` on.
template <class Params, int kStep>
OK_INLINE void recompute_p_transposed(const Params& params, Accumulator<16, kStep>& s,
                                      const BackwardStats<float>* stats, const float (&bias)[2],
                                      int first_key, int warp_key, int query) {
  if constexpr (Params::kScoring != Scoring::kRaw)
    s.each([&](float& x, int r, int) { x = fmaf(x, params.scale, bias[r]); });
  recompute_p<kStep / 64>(params, stats, s, [&](int, int c) { return s.column(c); });
  if (first_key + kOwnKeys<Params> > params.keys_seen(query)) {
    s.each([&](float& x, int r, int c) {
      x = warp_key + s.row(r) < params.keys_seen(query + s.column(c)) ? x : 0;
    });
  }
}

// The last launch scales dQ and rounds it. A block of two warpgroups takes each DqSums.
template <class Params>
__global__ void attention_round_dq(Params params, const DqSums* sums) {
  using T = typename Params::Stored;
  constexpr int kStep = kQueriesOfStep<Params>;
  __shared__ Box<T, 16 * kConsumerWarps> staging;
  int warp = threadIdx.x / kWarp, beside = kStep > 64 ? 0 : warp / 4 * 64;
  Accumulator<16, 64> dq;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    auto values = Vector<float, 4>(sums[blockIdx.x].at[warp][j][threadIdx.x % kWarp]).unpack();
#pragma unroll
    for (int e = 0; e < 4; ++e) dq.at[0][j][e] = values[e] * params.scale;
  }
  u32 steps = ceil_div(params.queries, kStep), step = blockIdx.x / kDqSumsOfStep<Params>;
  int first_row = int(step % steps) * kStep - beside;
  int first_column = blockIdx.x % kDqSumsOfStep<Params> * 128 + beside;
  Matrix<T> to = params.head(step / steps).dq;
  to.data += first_column;
  store_by_vectors(RegisterTile<T, 64>(dq), staging, to, first_row, params.queries,
                   params.qk_size - first_column);
}

}  // namespace ok
