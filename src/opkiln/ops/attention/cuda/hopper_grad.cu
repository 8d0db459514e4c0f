// The gradients of FlashAttention on sm_90, in one pass of five products where flash_grad.cu takes
// seven. problem.h has the formulas.
//
// A block keeps 128 rows of K and V, 64 for each of two consumer warpgroups. It computes S and dP
// transposed, so that P^T and dS^T feed the products for dV and dK straight from registers.
#include "hopper_grad.cuh"

namespace ok {

template <u32 kSharedBytes, int kStages, class Params>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_hopper_grad(const __grid_constant__ TmaTensor<i64> q,
                          const __grid_constant__ TmaTensor<i64> k,
                          const __grid_constant__ TmaTensor<i64> v,
                          const __grid_constant__ TmaTensor<i64> dout, Params params,
                          DqSums* dq_sums, u32 heads_together) {
  using T = typename Params::Stored;
  constexpr int kStep = kQueriesOfStep<Params>, kHead = Params::kHead;
  static_assert(kHead <= 128, "a warpgroup's registers must hold both dK and dV");
  struct Shared : GradientInputs<kStages, Params> {
    SharedTile<T, kOwnKeys<Params>, kStep> ds[2];  // Steps use the two in turn.
    DqSums dq;                                     // on its way to global memory
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();
  int warp = uniform_warp_index(), group = warp / 4;
  shared.init();
  KeyTile tile(params, heads_together);

  if (group == 2) {
    // Producers.
    decrease_registers<24>();
    shared.produce(warp % 4, params, tile, q, k, v, dout);
  } else {
    // Consumers. dK and dV sum over all queries of every head that shares these keys.
    increase_registers<240>();
    int warp_key = tile.first_key + 16 * warp, lane = threadIdx.x % kWarp, turn = 0;
    u32 members = params.inner.count;
    PipelineState<kStages> state;
    Accumulator<16, kHead> dk, dv;
    fence_operands(dk);
    fence_operands(dv);
    shared.kv_full.wait(0);
    for (u32 member = 0; member < members; ++member) {
      float bias[2];
      for (int r = 0; r < 2; ++r)
        bias[r] = score(params, params.head(tile.kv_head, member), 0, 0, warp_key + dk.row(r));
      DqSums* dq_of_head =
          dq_sums + (i64(tile.kv_head) * members + member) * ceil_div(params.queries, kStep);

      for (int query = params.first_query(tile.first_key); query < params.queries;
           query += kStep, turn ^= 1) {
        // Start S^T = K Q^T and dP^T = V dO^T. They become P^T and dS^T in place.
        const BackwardStats<float>* stats = shared.stats[state.stage];
        Accumulator<16, kStep> p, ds;
        shared.pipeline.consumer_wait(state);
        start_gemm_ss<kHead, true, true>(p, shared.k, 64 * group, shared.q[state.stage]);
        start_gemm_ss<kHead, true, true>(ds, shared.v, 64 * group, shared.dout[state.stage]);

        // dV += P^T dO.
        wgmma_wait<1>();
        fence_operands(p);
        recompute_p_transposed(params, p, stats, bias, tile.first_key, warp_key, query);
        start_gemm_rs(dv, RegisterTile<T, kStep>(p), shared.dout[state.stage]);

        // dS = P (dP - D). It goes to shared memory too, since dQ needs that of both warpgroups.
        wgmma_wait<1>();
        fence_operands(ds);
        ds.each([&](float& x, int r, int c) {
          x = p(r, c) * (x - stats[c / 16].delta[ds.column(c % 16)]);
        });
        RegisterTile<T, kStep> rounded_ds(ds);
#pragma unroll
        for (int j = 0; j < kStep / 64; ++j) stage_rows(shared.ds[turn].boxes[j], rounded_ds, j);
        fence_async_proxy();
        named_barrier_sync<kConsumerWarps * kWarp>(1);

        // Start this warpgroup's tile of dQ = dS K, and dK += dS^T Q.
        Accumulator<16, 64> dq;
        start_gemm_ss<kOwnKeys<Params>, false, false>(dq,
                                                      shared.ds[turn].boxes[kStep > 64 ? group : 0],
                                                      0, shared.k.boxes[kStep > 64 ? 0 : group]);
        start_gemm_rs(dk, rounded_ds, shared.q[state.stage]);

        // Add dQ to global memory by TMA, while the product for dK runs.
        if (lane == 0) tma_store_wait<0>();
        __syncwarp();
        wgmma_wait<1>();
        fence_operands(dq);
#pragma unroll
        for (int j = 0; j < 8; ++j) shared.dq.at[warp][j][lane] = four_of(dq, j);
        fence_async_proxy();
        __syncwarp();
        if (lane == 0) {
          float* to = reinterpret_cast<float*>(dq_of_head[query / kStep].at[warp]);
          bulk_add(to, shared.dq.at[warp], sizeof(shared.dq.at[0]));
        }
        wgmma_wait<0>();
        fence_operands(dk);
        fence_operands(dv);
        shared.pipeline.consumer_release_and_advance(state);
      }
    }

    // Epilogue. Both warpgroups have finished with V, so its memory serves for staging.
    auto h = params.head(tile.kv_head, 0);
    dk.each([&](float& x, int, int) { x *= params.scale; });
    store_by_vectors(RegisterTile<T, kHead>(dv), shared.v.boxes[0], h.dv, tile.first_key,
                     params.keys, params.v_size);
    store_by_vectors(RegisterTile<T, kHead>(dk), shared.v.boxes[0], h.dk, tile.first_key,
                     params.keys, params.qk_size);
    if (lane == 0) tma_store_wait<0>();
  }
}

}  // namespace ok
