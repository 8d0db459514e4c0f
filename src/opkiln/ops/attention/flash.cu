// FlashAttention. A block keeps a tile of queries, and keys and values pass by it once.
//
// Each row carries the top score so far, and its sum and result relative to that top. When a
// higher one comes, both shrink to match. So no score is ever stored, or computed twice. Values
// arrive while the scores are computed, and the next keys while the values are blended.
#include "engines.cuh"

namespace ok {

// With few queries, blocks share the keys out along the grid's y, and each leaves one of these for
// every query.
template <int kHead>
struct alignas(8) Partial {
  float top, sum, row[kHead];
};

template <class C, bool kShares, class P>
__global__ void __launch_bounds__(C::kThreads)
    attention_flash(P p, Partial<P::kHead>* partials, int keys_of_share) {
  using T = typename P::Stored;
  struct Shared {
    Tile<T, C::kHeight, P::kHead> q;
    Tile<T, C::kStep, P::kHead> k, v;
  };
  extern __shared__ __align__(16) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);

  // Under a causal mask the last queries have the most work, so they start first.
  u32 tiles = ceil_div(p.queries, C::kHeight), number = blockIdx.x / tiles;
  int first = (tiles - 1 - blockIdx.x % tiles) * C::kHeight, own = threadIdx.x / kWarp * C::kRows;
  int begin = kShares ? blockIdx.y * keys_of_share : 0, end = p.keys_seen(first + C::kHeight - 1);
  if (kShares) end = begin + smaller(end - begin, keys_of_share);
  auto h = p.head(number);

  constexpr int kOwnRows = C::kRows / 8;
  Sums<C::kRows, P::kHead> result;
  float top[kOwnRows], sum[kOwnRows] = {};
#pragma unroll
  for (float& each : top) each = -infinity<float>();

  if (begin < end) {
    shared.q.template fetch<C>(h.q, first, p.queries, p.depth);
    shared.k.template fetch<C>(h.k, begin, end, p.depth);
  }
  for (int key = begin; key < end; key += C::kStep) {
    wait_for_tiles();
    shared.v.template fetch<C>(h.v, key, end, p.width);
    Sums<C::kRows, C::kStep> s;
    C::Engine::compare(s, shared.q, own, shared.k);
    wait_for_tiles();
    if (key + C::kStep < end) shared.k.template fetch<C>(h.k, key + C::kStep, end, p.depth);

    s.each([&](float& x, int r, int c) {
      x = scored(p, h, x, first + own + s.row(r), key + s.column(c));
    });
    if (key + C::kStep > p.keys_seen(first)) {  // only the last tiles reach an edge
      s.each([&](float& x, int r, int c) {
        if (key + s.column(c) >= p.keys_seen(first + own + s.row(r))) x = -infinity<float>();
      });
    }

    float base[kOwnRows], shrink[kOwnRows];
    s.each([&](float x, int r, int c) { base[r] = quick_max(c ? base[r] : top[r], x); });
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float higher = warp_reduce<4>(base[r], [](float a, float b) { return quick_max(a, b); });
      base[r] = or_zero<float>(higher);
      shrink[r] = quick_exp2((top[r] - base[r]) * unit(p));
      top[r] = higher, sum[r] *= shrink[r];
    }
    s.each([&](float& x, int r, int) {
      // One multiply-add is enough, unless a mask may have made the scores huge.
      x = quick_exp2(P::kScoring == Scoring::kRaw ? fmaf(x, unit(p), -base[r] * unit(p))
                                                  : (x - base[r]) * unit(p));
      sum[r] += x;
    });
    result.each([&](float& x, int r, int) { x *= shrink[r]; });
    C::Engine::blend(result, s, shared.v);
  }

  Partial<P::kHead>* share = partials + (i64(number) * gridDim.y + blockIdx.y) * p.queries;
  float factor[kOwnRows];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    int query = first + own + result.row(r);
    bool writes = query < p.queries && threadIdx.x % 4 == 0;
    float total = warp_reduce<4>(sum[r], Plus::combine<float>);
    float score = P::kScoring == Scoring::kRaw ? top[r] * p.scale : top[r];
    factor[r] = kShares ? 1 : p.conclude(h, query, score, total, writes);
    if (kShares && writes) share[query].top = score, share[query].sum = total;
  }
  result.each([&](float& x, int r, int) { x *= factor[r]; });
  if constexpr (kShares) {
    Matrix<float> rows = {share->row, P::kHead + 2, 1};
    result.template store<true>(rows, first + own, p.queries, P::kHead);
  } else {
    result.template store<C::kAligned>(h.out, first + own, p.queries, p.width);
  }
}

// A block for each query, and a thread for each element of its result.
template <class P>
__global__ void attention_merge(P p, const Partial<P::kHead>* partials, int shares) {
  int query = blockIdx.x % p.queries, column = threadIdx.x;
  auto h = p.head(blockIdx.x / p.queries);
  partials += i64(blockIdx.x / p.queries) * shares * p.queries + query;
  float top = -infinity<float>(), sum = 0, result = 0;
  for (int i = column % kWarp; i < shares; i += kWarp)
    top = quick_max(top, partials[i * p.queries].top);
  top = warp_reduce(top, [](float a, float b) { return quick_max(a, b); });
#pragma unroll 8
  for (int i = 0; i < shares; ++i) {
    const auto& part = partials[i * p.queries];
    float weight = quick_exp2((part.top - or_zero<float>(top)) * kLog2E);
    sum += weight * part.sum, result += weight * part.row[column];
  }
  result *= p.conclude(h, query, top, sum, column == 0);
  if (column < p.width) h.out(query, column) = narrow<typename P::Stored>(result);
}

}  // namespace ok
