// hopper_grad.cu for heads past 128, where a warpgroup's registers hold dk or dv but not both.
//
// So the two share 64 keys and split the products. One computes the weights and keeps dv. The other
// gets the weights through shared memory, computes their slopes and keeps dk. Then each takes every
// other square of dq.
#include "hopper_grad.cuh"

namespace ok {

template <int kStages, class P>
__global__ void __launch_bounds__(384, 1)
    attention_hopper_wide_grad(const __grid_constant__ Mapped q, const __grid_constant__ Mapped k,
                               const __grid_constant__ Mapped v,
                               const __grid_constant__ Mapped grad, P p, QueryGradient* dq,
                               u32 together) {
  using T = typename P::Stored;
  constexpr int kHasWeights = 1, kHasSlopes = 2;  // barriers
  struct Shared : Operands<kStages, P> {
    Square<T> slopes;
    Vector<float, 4> weights[8][128];  // in the order of the registers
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
    bool weighs = group == 1;
    int key = own.top + warp % 4 * 16, thread = threadIdx.x % 128;
    u32 members = p.inner.count;
    Ring<kStages> ring;
    Sums<16, P::kHead> total;
    settle(total);
    shared.has_keys.wait(0);
    for (u32 member = 0; member < members; ++member) {
      float bias[2];
      for (int r = 0; r < 2; ++r)
        bias[r] = scored(p, p.head(own.set, member), 0, 0, key + total.row(r));
      i64 steps_before = (i64(own.set) * members + member) * ceil_div(p.queries, 64);

      for (int query = p.first_query(own.top); query < p.queries; query += 64) {
        const Notes<float>* notes = shared.notes[ring.stage];
        auto &q_tile = shared.q[ring.stage], &grad_tile = shared.grad[ring.stage];
        Sums<16, 64> s;
        shared.queries.wait(ring);
        start_compare(s, weighs ? shared.k : shared.v, 0, weighs ? q_tile : grad_tile);
        wait_for_products<0>();
        settle(s);
        if (weighs) {
          weigh_by_notes(p, s, notes, bias, own.top, key, query);
#pragma unroll
          for (int j = 0; j < 8; ++j) shared.weights[j][thread] = four_of(s, j);
          arrive_at<256>(kHasWeights);
        } else {
          sync_at<256>(kHasWeights);
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            auto weights = Vector<float, 4>(shared.weights[j][thread]).unpack();
#pragma unroll
            for (int e = 0; e < 4; ++e)
              s.at[0][j][e] = weights[e] * (s.at[0][j][e] - notes->mean[s.column(2 * j + e % 2)]);
          }
        }
        Rounded<T, 64> rounded(s);
        if (!weighs) rounded.put(0, shared.slopes), publish_to_copy_engine();
        start_blend(total, rounded, weighs ? grad_tile : q_tile);
        sync_at<256>(kHasSlopes);

        QueryGradient* to = dq + (steps_before + query / 64) * kGradientsOfStep<P>;
#pragma unroll
        for (int i = 0; i < kGradientsOfStep<P>; ++i) {
          if (i > 0 && 2 * i + group >= P::kHead / 64) break;
          start_square(s, shared.slopes, shared.k.at[2 * i + group]);
          if (i == 0) wait_for_products<1>(), settle(total), shared.queries.release(ring);
          wait_for_products<0>();
          settle(s);
#pragma unroll
          for (int j = 0; j < 8; ++j) add_four(&to[i].at[warp][j][thread % kWarp], s.at[0][j]);
        }
      }
    }

    // Both warpgroups have finished with v, which leaves its place for the way out.
    auto h = p.head(own.set, 0);
    total.each([&](float& x, int, int) { x *= weighs ? 1 : p.scale; });
    auto& staging = reinterpret_cast<Slab<T, 16 * kMathWarps>&>(shared.v);
    Rounded<T, P::kHead>(total).store(staging, weighs ? h.dv : h.dk, own.top - 64 * group, p.keys,
                                      weighs ? p.width : p.depth);
  }
}

}  // namespace ok
