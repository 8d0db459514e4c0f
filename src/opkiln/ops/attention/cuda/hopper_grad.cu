// The gradients of FlashAttention on sm_90, in one pass of five products where flash_grad.cu takes
// seven. problem.h has the formulas.
//
// A block keeps 128 rows of K and V, 64 for each of two consumer warpgroups. It computes S and dP
// transposed, so that P^T and dS^T feed the products for dV and dK straight from registers.
#include "hopper_grad.cuh"

namespace ok {

// A step takes kStep queries. With 128, the two warpgroups' tiles of dQ lie one above the other,
// and with 64 side by side.
template <u32 kSharedBytes, int kStep, class Params>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_hopper_grad(const __grid_constant__ TmaTensor<i64> q,
                          const __grid_constant__ TmaTensor<i64> k,
                          const __grid_constant__ TmaTensor<i64> v,
                          const __grid_constant__ TmaTensor<i64> dout,
                          const __grid_constant__ Params params, DqSums<Params::kHead>* dq_sums,
                          u32 heads_together, u32 cluster) {
  using T = typename Params::Stored;
  using Inputs = GradientInputs<kStep, 2, Params>;
  constexpr int kHead = Params::kHead, kDqColumns = smaller(kHead, 64);
  constexpr bool kIsStacked = kStep == 128, kIsTight = kHead + kStep > 176;
  static_assert(kHead <= (kIsStacked ? 64 : 128), "a warpgroup's registers must hold dK and dV");
  struct Shared : Inputs {
    SharedTile<T, 128, kStep> ds[2];  // Steps use the two in turn.
    DqSums<kHead> dq[kStep / 64];     // on their way to global memory
    typename Inputs::Small small;
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();
  auto& small = shared.small;
  int warp = uniform_warp_index(), group = warp / 4;
  shared.init(small);
  KeyTile tile(params, heads_together, cluster);

  if (group == 2) {
    // Producers.
    decrease_registers<kIsTight ? 24 : 40>();
    return shared.produce(small, warp % 4, params, tile, q, k, v, dout);
  }

  // Consumers. dK and dV sum over all queries of every head that shares these keys.
  increase_registers<kIsTight ? 240 : 232>();
  int lane = threadIdx.x % kWarp, dq_block = kIsStacked ? group : 0, dq_tile = group - dq_block;
  auto band = params.band(uniform(params.keys_of(params.head(tile.kv_head, 0))));
  PipelineState<Inputs::kStages> state;
  PipelineState<1> mask_state;
  Accumulator<16, kHead> dk, dv;
  fence_operands(dk);
  fence_operands(dv);
  auto query_at = [&](PipelineState<Inputs::kStages> at) {
    small.pipeline.consumer_wait(at);
    return uniform(small.steps[at.stage].query);
  };
  small.kv_full.wait(0);
  for (int turn = 0, query = query_at(state); query >= 0; turn ^= 1) {
    // Start S^T = K Q^T and dP^T = V dO^T. They become P^T and dS^T in place.
    const QueryStep& step = small.steps[state.stage];
    const BackwardStats<float>* stats = small.stats[state.stage];
    Accumulator<16, kStep> p, ds;
    start_gemm_ss<kHead, true, true>(p, shared.k, 64 * group, shared.q[state.stage]);
    start_gemm_ss<kHead, true, true>(ds, shared.v, 64 * group, shared.dout[state.stage]);
    bool is_large = has_large_scores<kStep / 64, Params>(stats);

    // dV += P^T dO.
    wgmma_wait<1>();
    fence_operands(p);
    recompute_p_transposed(params, band, p, step, query, stats, is_large,
                           tile.first_key + 64 * group, small.masks[group], mask_state);
    start_gemm_rs(dv, rounded_kept<Params>(p), shared.dout[state.stage]);

    // dS = P (dP - D). It goes to shared memory too, since dQ needs that of both warpgroups.
    wgmma_wait<1>();
    fence_operands(ds);
    ds.each([&](float& x, int r, int c) {
      x = score_gradient(params, p(r, c), x, stats[c / 16].delta[ds.column(c % 16)]);
    });
    RegisterTile<T, kStep> rounded_ds(ds);
#pragma unroll
    for (int j = 0; j < kStep / 64; ++j) stage_rows(shared.ds[turn].boxes[j], rounded_ds, j);
    fence_async_proxy();
    named_barrier_sync<kConsumerWarps * kWarp>(1);

    // Start this warpgroup's tile of dQ = dS K, and dK += dS^T Q.
    Accumulator<16, kDqColumns> dq;
    start_gemm_ss<128, false, false>(dq, shared.ds[turn].boxes[dq_block], 0,
                                     shared.k.boxes[kHead > 64 ? dq_tile : 0]);
    start_gemm_rs(dk, rounded_ds, shared.q[state.stage]);

    // Add dQ to global memory by TMA, while the product for dK runs.
    if (lane == 0) tma_store_wait<0>();
    __syncwarp();
    wgmma_wait<1>();
    fence_operands(dq);
    int runs = DqSums<kHead>::runs_in(dq_tile);
    auto* staged = shared.dq[dq_block].of(dq_tile, warp);
#pragma unroll
    for (int j = 0; j < kDqColumns / 8; ++j) {
      if (j < runs) staged[j][lane] = four_of(dq, j);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane == 0 && runs) {
      auto* to = dq_sums[step.dq_sums + dq_block].of(dq_tile, warp);
      bulk_add(reinterpret_cast<float*>(to), staged, runs * sizeof(*staged));
    }

    // The next step is looked up while that product runs, too. After a short step its loads may
    // still be on their way, and waiting for them would hold up the release of this stage.
    int stage = state.stage;
    state.advance();
    if (kIsStacked) query = query_at(state);
    wgmma_wait<0>();
    fence_operands(dk);
    fence_operands(dv);
    small.pipeline.consumer_release(stage);
    if (!kIsStacked) query = query_at(state);
  }

  // Epilogue. Both warpgroups have finished with V, so its memory serves for staging.
  launch_dependents();
  if (add_across_cluster<kHead>(tile, &shared.k, dk, dv)) {
    auto h = params.head(tile.kv_head, 0);
    dk.each([&](float& x, int, int) { x *= params.scale; });
    if (Params::kDrops) dv.each([&](float& x, int, int) { x *= params.keep_scale; });
    store_by_vectors(RegisterTile<T, kHead>(dv), shared.v.boxes[0], h.dv, tile.first_key,
                     params.keys, params.v_size);
    store_by_vectors(RegisterTile<T, kHead>(dk), shared.v.boxes[0], h.dk, tile.first_key,
                     params.keys, params.qk_size);
  }
  if (lane == 0) tma_store_wait<0>();
}

}  // namespace ok
