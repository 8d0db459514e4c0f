// hopper_grad.cu for heads past 128, where a warpgroup's registers hold dK or dV but not both.
//
// So the two consumers share 64 keys and divide the products. One computes P and keeps dV. The
// other computes dP, receives P through shared memory to make dS, and keeps dK. Then each takes
// every other 64 x 64 tile of dQ.
#include "hopper_grad.cuh"

namespace ok {

template <u32 kSharedBytes, int kStages, class Params>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attention_hopper_wide_grad(const __grid_constant__ TmaTensor<i64> q,
                               const __grid_constant__ TmaTensor<i64> k,
                               const __grid_constant__ TmaTensor<i64> v,
                               const __grid_constant__ TmaTensor<i64> dout, Params params,
                               DqSums* dq_sums, u32 heads_together) {
  using T = typename Params::Stored;
  constexpr int kHead = Params::kHead;
  constexpr int kPIsReady = 1, kDsIsReady = 2;  // named barriers
  static_assert(kOwnKeys<Params> == 64 && kQueriesOfStep<Params> == 64, "all tiles are 64 x 64");
  struct Shared : GradientInputs<kStages, Params> {
    Box<T, 64> ds;
    Vector<float, 4> p[8][kWarpgroup];  // in the accumulator's order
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
    // Consumers. Both run the same instructions, on different operands.
    increase_registers<240>();
    bool keeps_dv = group == 1;
    int warp_key = tile.first_key + warp % 4 * 16, thread = threadIdx.x % kWarpgroup;
    u32 members = params.inner.count;
    PipelineState<kStages> state;
    Accumulator<16, kHead> dk_or_dv;
    fence_operands(dk_or_dv);
    shared.kv_full.wait(0);
    for (u32 member = 0; member < members; ++member) {
      float bias[2];
      for (int r = 0; r < 2; ++r) {
        int key = warp_key + dk_or_dv.row(r);
        bias[r] = score(params, params.head(tile.kv_head, member), 0, 0, key);
      }
      i64 steps_before = (i64(tile.kv_head) * members + member) * ceil_div(params.queries, 64);

      for (int query = params.first_query(tile.first_key); query < params.queries; query += 64) {
        // S^T = K Q^T, or dP^T = V dO^T.
        const BackwardStats<float>* stats = shared.stats[state.stage];
        auto &q_tile = shared.q[state.stage], &dout_tile = shared.dout[state.stage];
        Accumulator<16, 64> s;
        shared.pipeline.consumer_wait(state);
        start_gemm_ss<kHead, true, true>(s, keeps_dv ? shared.k : shared.v, 0,
                                         keeps_dv ? q_tile : dout_tile);
        wgmma_wait<0>();
        fence_operands(s);

        // They become P^T, and dS^T = P^T (dP^T - D).
        if (keeps_dv) {
          recompute_p_transposed(params, s, stats, bias, tile.first_key, warp_key, query);
#pragma unroll
          for (int j = 0; j < 8; ++j) shared.p[j][thread] = four_of(s, j);
          named_barrier_arrive<2 * kWarpgroup>(kPIsReady);
        } else {
          named_barrier_sync<2 * kWarpgroup>(kPIsReady);
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            auto p = Vector<float, 4>(shared.p[j][thread]).unpack();
#pragma unroll
            for (int e = 0; e < 4; ++e)
              s.at[0][j][e] = p[e] * (s.at[0][j][e] - stats->delta[s.column(2 * j + e % 2)]);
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
        DqSums* to = dq_sums + (steps_before + query / 64) * kDqSumsOfStep<Params>;
#pragma unroll
        for (int i = 0; i < kDqSumsOfStep<Params>; ++i) {
          if (i > 0 && 2 * i + group >= kHead / 64) break;
          start_gemm_ss<64, false, false>(s, shared.ds, 0, shared.k.boxes[2 * i + group]);
          if (i == 0) {
            wgmma_wait<1>();
            fence_operands(dk_or_dv);
            shared.pipeline.consumer_release_and_advance(state);
          }
          wgmma_wait<0>();
          fence_operands(s);
#pragma unroll
          for (int j = 0; j < 8; ++j)
            atomic_add_four(&to[i].at[warp][j][thread % kWarp], s.at[0][j]);
        }
      }
    }

    // Epilogue. Both warpgroups have finished with V, so its memory serves for staging.
    auto h = params.head(tile.kv_head, 0);
    dk_or_dv.each([&](float& x, int, int) { x *= keeps_dv ? 1 : params.scale; });
    auto& staging = reinterpret_cast<Box<T, 16 * kConsumerWarps>&>(shared.v);
    store_by_vectors(RegisterTile<T, kHead>(dk_or_dv), staging, keeps_dv ? h.dv : h.dk,
                     tile.first_key - 64 * group, params.keys,
                     keeps_dv ? params.v_size : params.qk_size);
  }
}

}  // namespace ok
