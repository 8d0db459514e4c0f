// hopper_grad.cu for heads past 128, where a warpgroup's registers hold dK or dV but not both.
//
// So the two consumers share 64 keys and divide the products. One computes P and keeps dV. The
// other computes dP, receives P through shared memory to make dS, and keeps dK. Then each takes
// every other 64 x 64 tile of dQ.
#include "hopper_grad.cuh"

namespace ok {

template <u32 kSharedBytes, int kStep, class Params>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_hopper_wide_grad(const __grid_constant__ TmaTensor<i64> q,
                               const __grid_constant__ TmaTensor<i64> k,
                               const __grid_constant__ TmaTensor<i64> v,
                               const __grid_constant__ TmaTensor<i64> dout,
                               const __grid_constant__ Params params,
                               DqSums<Params::kHead>* dq_sums, u32 heads_together, u32 cluster) {
  using T = typename Params::Stored;
  using Inputs = GradientInputs<kStep, 1, Params>;
  constexpr int kHead = Params::kHead;
  constexpr int kPIsReady = 1, kDsIsReady = 2;  // named barriers
  static_assert(kOwnKeys<Params> == 64 && kStep == 64 && kHead % 64 == 0, "all tiles are 64 x 64");
  struct Shared : Inputs {
    Box<T, 64> ds;
    Vector<float, 4> p[8][kWarpgroup];  // in the accumulator's order
    typename Inputs::Small small;
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();
  auto& small = shared.small;
  int warp = uniform_warp_index(), group = warp / 4;
  shared.init(small);
  KeyTile tile(params, heads_together, cluster);

  if (group == 2) {
    // Producers.
    decrease_registers<40>();
    return shared.produce(small, warp % 4, params, tile, q, k, v, dout);
  }

  // Consumers. Both run the same instructions, on different operands.
  increase_registers<232>();
  bool keeps_dv = group == 1;
  int thread = threadIdx.x % kWarpgroup;
  auto band = params.band(uniform(params.keys_of(params.head(tile.kv_head, 0))));
  PipelineState<Inputs::kStages> state;
  PipelineState<1> mask_state;
  Accumulator<16, kHead> dk_or_dv;
  fence_operands(dk_or_dv);
  small.kv_full.wait(0);
  while (true) {
    small.pipeline.consumer_wait(state);
    const QueryStep& step = small.steps[state.stage];
    int query = uniform(step.query);
    if (query < 0) break;

    // S^T = K Q^T, or dP^T = V dO^T.
    const BackwardStats<float>* stats = small.stats[state.stage];
    auto &q_tile = shared.q[state.stage], &dout_tile = shared.dout[state.stage];
    Accumulator<16, 64> s;
    start_gemm_ss<kHead, true, true>(s, keeps_dv ? shared.k : shared.v, 0,
                                     keeps_dv ? q_tile : dout_tile);
    bool is_large = has_large_scores<1, Params>(stats);
    wgmma_wait<0>();
    fence_operands(s);

    // They become P^T, and dS^T = P^T (dP^T - D).
    if (keeps_dv) {
      recompute_p_transposed(params, band, s, step, query, stats, is_large, tile.first_key,
                             small.masks[0], mask_state);
#pragma unroll
      for (int j = 0; j < 8; ++j) shared.p[j][thread] = four_of(s, j);
      named_barrier_arrive<2 * kWarpgroup>(kPIsReady);
      s.each([](float& x, int, int) { x = kept<Params>(x); });
    } else {
      named_barrier_sync<2 * kWarpgroup>(kPIsReady);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        auto p = Vector<float, 4>(shared.p[j][thread]).unpack();
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          float& x = s.at[0][j][e];
          x = score_gradient(params, p[e], x, stats->delta[s.column(2 * j + e % 2)]);
        }
      }
    }

    // dV += P^T dO, or dK += dS^T Q.
    RegisterTile<T, 64> rounded(s);
    if (!keeps_dv) {
      stage_rows(shared.ds, rounded, 0);
      fence_async_proxy();
    }
    start_gemm_rs(dk_or_dv, rounded, keeps_dv ? dout_tile : q_tile);
    named_barrier_sync<2 * kWarpgroup>(kDsIsReady);

    // dQ = dS K, a tile at a time. It is added to global memory straight from the registers.
    DqSums<kHead>& to = dq_sums[step.dq_sums];
#pragma unroll
    for (int i = 0; i < ceil_div(kHead, 128); ++i) {
      if (i > 0 && 2 * i + group >= kHead / 64) break;
      start_gemm_ss<64, false, false>(s, shared.ds, 0, shared.k.boxes[2 * i + group]);
      if (i == 0) {
        wgmma_wait<1>();
        fence_operands(dk_or_dv);
        small.pipeline.consumer_release_and_advance(state);
      }
      wgmma_wait<0>();
      fence_operands(s);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        atomic_add_four(&to.of(2 * i + group, warp)[j][thread % kWarp], s.at[0][j]);
    }
  }

  // Epilogue. Both warpgroups have finished with V, so its memory serves for staging.
  launch_dependents();
  if (!add_across_cluster<kHead>(tile, &shared.k, dk_or_dv)) return;
  auto h = params.head(tile.kv_head, 0);
  float factor = keeps_dv ? (Params::kDrops ? params.keep_scale : 1) : params.scale;
  dk_or_dv.each([&](float& x, int, int) { x *= factor; });
  auto& staging = reinterpret_cast<Box<T, 16 * kConsumerWarps>&>(shared.v);
  store_by_vectors(RegisterTile<T, kHead>(dk_or_dv), staging, keeps_dv ? h.dv : h.dk,
                   tile.first_key - 64 * group, params.keys,
                   keeps_dv ? params.v_size : params.qk_size);
}

}  // namespace ok
