// From products of q and k to weights: as they come in the forward pass, and again from the notes.
#pragma once
#include "tiles.cuh"

namespace ok {

constexpr float kLog2E = 1.44269504088896341f;

// A product of q and k as a score. Under kRaw the scale is left for `unit`.
template <class P>
OK_INLINE float scored(const P& p, const typename P::Head& h, float product, int query, int key) {
  if constexpr (P::kScoring == Scoring::kRaw) return product;
  int mask_row = P::kScoring == Scoring::kFullMask ? smaller(query, p.queries - 1) : 0;
  return fmaf(product, p.scale, p.bias(h.mask.row(mask_row), smaller(key, p.keys - 1)));
}

// A weight is 2 to the power of this many times a difference of scores.
template <class P>
OK_INLINE float unit(const P& p) {
  return P::kScoring == Scoring::kRaw ? p.scale * kLog2E : kLog2E;
}

// Of the scores from this query and this key on. Only the last tiles of keys need it.
template <class P, int kRows, int kStep>
OK_INLINE void hide_unseen(const P& p, Sums<kRows, kStep>& s, int query, int key) {
  s.each([&](float& x, int r, int c) {
    int seen = p.keys_seen(query + s.row(r)) - key - s.column(0);
    if (s.column(c) - s.column(0) >= seen) x = -infinity<float>();
  });
}

// Each of a warp's rows carries the top score so far, and its sum and result relative to that top.
// When a higher one comes, both shrink to match. So no score is ever stored, or computed twice.
template <int kRows>
struct RunningSoftmax {
  static constexpr int kOwnRows = kRows / 8;
  float top[kOwnRows], sum[kOwnRows] = {}, shrink[kOwnRows];

  OK_INLINE RunningSoftmax() {
#pragma unroll
    for (float& each : top) each = -infinity<float>();
  }

  // Turns the next scores into weights.
  template <class P, int kStep>
  OK_INLINE void weigh(const P& p, Sums<kRows, kStep>& s) {
    float base[kOwnRows];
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
  }

  // Whether the latest scores raised any top of the warp's.
  OK_INLINE bool has_risen() const {
    bool any = false;
#pragma unroll
    for (float factor : shrink) any |= factor != 1;
    return __any_sync(0xffffffff, any);
  }

  // Makes a result of the earlier weights fit the latest ones.
  template <int kHead>
  OK_INLINE void rescale(Sums<kRows, kHead>& result) const {
    result.each([&](float& x, int r, int) { x *= shrink[r]; });
  }

  OK_INLINE float total(int r) const { return warp_reduce<4>(sum[r], Plus::combine<float>); }

  template <class P>
  OK_INLINE float top_score(const P& p, int r) const {
    return P::kScoring == Scoring::kRaw ? top[r] * p.scale : top[r];
  }

  // Divides the result by the totals, and keeps the statistics of the queries from `first` on.
  template <class P, int kHead>
  OK_INLINE void conclude(const P& p, const typename P::Head& h, int first,
                          Sums<kRows, kHead>& result) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      int query = first + result.row(r);
      bool writes = query < p.queries && threadIdx.x % 4 == 0;
      shrink[r] = p.conclude(h, query, top_score(p, r), total(r), writes);
    }
    rescale(result);
  }
};

template <class P>
OK_INLINE float noted_weight(const P& p, const Notes<float>& notes, int at, float score) {
  if constexpr (P::kScoring == Scoring::kRaw) {
    return quick_exp2(fmaf(score, unit(p), -notes.top[at]));
  } else {
    return quick_exp2((score - notes.top[at]) * unit(p)) * notes.inverse[at];
  }
}

}  // namespace ok
