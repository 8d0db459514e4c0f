// What the two Hopper gradients share. A block keeps some keys and values while queries go by.
//
// dq sums over all blocks: each adds its share to floats in global memory, in whatever order they
// come. So unlike flash_grad.cu, these do not repeat bit for bit.
#pragma once
#include "warpgroups.cuh"

namespace ok {

constexpr int kMathWarps = 8;
template <class P> constexpr int kOwnKeys = P::kHead <= 128 ? 128 : 64;
template <class P> constexpr int kQueriesOfStep = P::kHead == 64 ? 128 : 64;

// Two squares of 64 x 64 of dq, one for each warpgroup: one above the other for a head of 64, and
// else side by side. They stay in the order of the registers until they are complete.
struct QueryGradient {
  Vector<float, 4> at[kMathWarps][8][kWarp];
};
template <class P> constexpr int kGradientsOfStep = ceil_div(P::kHead, 128);

OK_INLINE Vector<float, 4> four_of(const Sums<16, 64>& square, int j) {
  const float* four = square.at[0][j];
  return Vector<float, 4>::pack({four[0], four[1], four[2], four[3]});
}

// Blocks take `together` sets of heads at a time, whose data then shares the L2 cache, and among
// those the first keys first, since under a causal mask they have the most work.
struct OwnKeys {
  u32 set;
  int top;

  template <class P>
  OK_INLINE OwnKeys(const P& p, u32 together) {
    u32 tiles = ceil_div(p.keys, kOwnKeys<P>), before = blockIdx.x / (tiles * together) * together;
    u32 sets = smaller(together, u32(p.outer.count) - before), within = blockIdx.x - before * tiles;
    set = before + within % sets, top = within / sets * kOwnKeys<P>;
  }
};

template <int kStages, class P>
struct Operands {
  static constexpr int kStep = kQueriesOfStep<P>;
  Slabs<typename P::Stored, kOwnKeys<P>, P::kHead> k, v;
  Slabs<typename P::Stored, kStep, P::kHead> q[kStages], grad[kStages];
  Notes<float> notes[kStages][kStep / 64];
  Handover<kStages> queries;
  Barrier has_keys;

  // The whole block calls this.
  OK_INLINE void initialize() {
    if (threadIdx.x == 0) {
      queries.initialize(3, kMathWarps);
      has_keys.initialize(1);
      publish_barriers();
    }
    __syncthreads();
  }

  // A warp for each tensor, since one thread's registers cannot hold the places of them all.
  OK_INLINE void feed(int warp, const P& p, OwnKeys own, const Mapped& of_q, const Mapped& of_k,
                      const Mapped& of_v, const Mapped& of_grad) {
    if (threadIdx.x % kWarp) return;
    Ring<kStages> ring;
    auto stream = [&](u32 bytes, auto fill) {
#pragma unroll 1
      for (u32 member = 0; member < u32(p.inner.count); ++member) {
        auto h = p.head(own.set, member);
#pragma unroll 1
        for (int query = p.first_query(own.top); query < p.queries;
             query += kStep, ring.advance()) {
          Barrier& filled = queries.claim(ring);
          filled.expect(bytes);
          fill(h, query, filled);
        }
      }
    };
    if (warp == 0) {
      auto h = p.head(own.set, 0);
      has_keys.expect(sizeof(k) + sizeof(v));
      k.fetch(of_k, has_keys, h.k.data - p.first.k.data, own.top);
      v.fetch(of_v, has_keys, h.v.data - p.first.v.data, own.top);
    } else if (warp == 1) {
      stream(sizeof(q[0]), [&](const auto& h, int query, Barrier& filled) {
        q[ring.stage].fetch(of_q, filled, h.q.data - p.first.q.data, query);
      });
    } else if (warp == 2) {
      stream(sizeof(grad[0]), [&](const auto& h, int query, Barrier& filled) {
        grad[ring.stage].fetch(of_grad, filled, h.grad.data - p.first.grad.data, query);
      });
    } else {
      stream(sizeof(notes[0]), [&](const auto& h, int query, Barrier& filled) {
        fetch_bytes(notes[ring.stage], filled, h.notes(query), sizeof(notes[0]));
      });
    }
  }
};

// Turns transposed products into weights, for a warp's keys from `key` on and a block's from `top`.
template <class P, int kStep>
OK_INLINE void weigh_by_notes(const P& p, Sums<16, kStep>& s, const Notes<float>* notes,
                              const float (&bias)[2], int top, int key, int query) {
  s.each([&](float& x, int r, int c) {
    if constexpr (P::kScoring != Scoring::kRaw) x = fmaf(x, p.scale, bias[r]);
    x = noted_weight(p, notes[c / 16], s.column(c % 16), x);
  });
  if (top + kOwnKeys<P> > p.keys_seen(query)) {
    s.each([&](float& x, int r, int c) {
      x = key + s.row(r) < p.keys_seen(query + s.column(c)) ? x : 0;
    });
  }
}

// Starts a square of dq, from slopes and k that both have a row for each key.
template <class T, int kKeys>
OK_INLINE void start_square(Sums<16, 64>& square, const Slab<T, kKeys>& slopes,
                            const Slab<T, kKeys>& k) {
  begin_products();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    wgmma<T, 64, false, false>(square.at[0][0], slopes.template descriptor<false>(step),
                               k.template descriptor<false>(step), step > 0);
  }
  commit_products();
}

// A block for each QueryGradient, with the same two warpgroups.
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
  u32 steps = ceil_div(p.queries, kStep), step = blockIdx.x / kGradientsOfStep<P>;
  int first = int(step % steps) * kStep - beside;
  int left = blockIdx.x % kGradientsOfStep<P> * 128 + beside;
  Matrix<T> to = p.head(step / steps).dq;
  to.data += left;
  Rounded<T, 64>(square).store(staging, to, first, p.queries, p.depth - left);
}

}  // namespace ok
