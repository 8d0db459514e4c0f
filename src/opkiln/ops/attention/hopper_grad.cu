// The gradients of FlashAttention on sm_90, in one pass of five products.
//
// A block keeps 128 keys and values, 64 for each of two warpgroups, while queries go by. It holds
// the scores transposed, so that the weights and their slopes feed dv and dk from registers.
#include "hopper_grad.cuh"

namespace ok {

template <int kStages, class P>
__global__ void __launch_bounds__(384, 1)
    attention_hopper_grad(const __grid_constant__ Mapped q, const __grid_constant__ Mapped k,
                          const __grid_constant__ Mapped v, const __grid_constant__ Mapped grad,
                          P p, QueryGradient* dq, u32 together) {
  using T = typename P::Stored;
  constexpr int kStep = kQueriesOfStep<P>;
  struct Shared : Operands<kStages, P> {
    Slabs<T, kOwnKeys<P>, kStep> slopes[2];
    QueryGradient dq;  // on its way to the copy engine
  };
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  int warp = __shfl_sync(0xffffffff, threadIdx.x / kWarp, 0), group = warp / 4;
  shared.initialize();
  OwnKeys own(p, together);

  if (group == 2) {
    give_up_registers<24>();
    shared.feed(warp % 4, p, own, q, k, v, grad);
  } else {
    take_registers<240>();
    int key = own.top + 16 * warp, lane = threadIdx.x % kWarp, turn = 0;
    u32 members = p.inner.count;
    Ring<kStages> ring;
    Sums<16, P::kHead> dk, dv;
    settle(dk), settle(dv);
    shared.has_keys.wait(0);
    for (u32 member = 0; member < members; ++member) {
      float bias[2];
      for (int r = 0; r < 2; ++r)
        bias[r] = scored(p, p.head(own.set, member), 0, 0, key + dk.row(r));
      QueryGradient* dq_of_head =
          dq + (i64(own.set) * members + member) * ceil_div(p.queries, kStep);

      for (int query = p.first_query(own.top); query < p.queries; query += kStep, turn ^= 1) {
        const Notes<float>* notes = shared.notes[ring.stage];
        Sums<16, kStep> weights, slopes;
        shared.queries.wait(ring);
        start_compare(weights, shared.k, group, shared.q[ring.stage]);
        start_compare(slopes, shared.v, group, shared.grad[ring.stage]);

        wait_for_products<1>();
        settle(weights);
        weigh_by_notes(p, weights, notes, bias, own.top, key, query);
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
        start_square(square, shared.slopes[turn].at[kStep > 64 ? group : 0],
                     shared.k.at[kStep > 64 ? 0 : group]);
        start_blend(dk, rounded, shared.q[ring.stage]);

        if (lane == 0) wait_for_stores<0>();
        __syncwarp();
        wait_for_products<1>();
        settle(square);
#pragma unroll
        for (int j = 0; j < 8; ++j) shared.dq.at[warp][j][lane] = four_of(square, j);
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
    auto h = p.head(own.set, 0);
    dk.each([&](float& x, int, int) { x *= p.scale; });
    Rounded<T, P::kHead>(dv).store(shared.v.at[0], h.dv, own.top, p.keys, p.width);
    Rounded<T, P::kHead>(dk).store(shared.v.at[0], h.dk, own.top, p.keys, p.depth);
    if (lane == 0) wait_for_stores<0>();
  }
}

}  // namespace ok
