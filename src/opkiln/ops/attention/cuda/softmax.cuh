// From S to P: by the online softmax in the forward pass, and again from the saved statistics in
// the backward pass.
#pragma once
#include "accumulator.cuh"

#include "../problem.h"

namespace ok {

constexpr float kLog2E = 1.44269504088896341f;

// Under kRaw an exponent is one multiply-add, S scale - max scale, of which only the second product
// is rounded. Past this score that rounding would show in P, so the maximum is subtracted first.
constexpr float kLargeScore = 512;

// Subtracts a scaled maximum from a product. Both passes round alike, so their weights agree.
OK_INLINE float below_max(float product, float scale, float max) {
  return fminf(__fmul_rn(product, scale) - max, 0);
}

// Scales and masks one element of Q K^T. Under kRaw the scale is left for `exp2_scale`.
template <class Params>
OK_INLINE float score(const Params& params, const typename Params::Head& h, float product,
                      int query, int key) {
  if constexpr (Params::kScoring == Scoring::kRaw) return product;
  int mask_row = Params::kScoring == Scoring::kFullMask ? smaller(query, params.queries - 1) : 0;
  float bias = params.bias(h.mask.row(mask_row), smaller(key, params.keys - 1));
  return fmaf(product, params.scale, bias);
}

// The hardware computes powers of 2, so P = 2^(exp2_scale * (S - max)).
template <class Params>
OK_INLINE float exp2_scale(const Params& params) {
  return Params::kScoring == Scoring::kRaw ? params.scale * kLog2E : kLog2E;
}

// Sets S to -inf past the last key and above the causal diagonal. S starts at `query` and `key`.
template <class Params, int kRows, int kStep>
OK_INLINE void mask_edge(const Params& params, Accumulator<kRows, kStep>& s, int query, int key) {
  s.each([&](float& x, int r, int c) {
    int seen = params.keys_seen(query + s.row(r)) - key - s.column(0);
    if (s.column(c) - s.column(0) >= seen) x = -infinity<float>();
  });
}

// Each row carries the largest score so far, and its sum and O relative to that maximum. When the
// maximum grows, both are rescaled to match. So no score is ever stored, or computed twice.
template <int kRows>
struct OnlineSoftmax {
  static constexpr int kOwnRows = kRows / 8;
  float max[kOwnRows], sum[kOwnRows] = {}, factor[kOwnRows];

  OK_INLINE OnlineSoftmax() {
#pragma unroll
    for (float& each : max) each = -infinity<float>();
  }

  // Turns the next tile of S into P, which is not yet divided by the sum.
  template <class Params, int kStep>
  OK_INLINE void exponentiate(const Params& params, Accumulator<kRows, kStep>& s) {
    float old_max[kOwnRows], shift[kOwnRows], scale = exp2_scale(params);
    s.each([&](float x, int r, int c) { shift[r] = quick_max(c ? shift[r] : max[r], x); });
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float new_max = warp_reduce<4>(shift[r], [](float a, float b) { return quick_max(a, b); });
      shift[r] = or_zero<float>(new_max);
      factor[r] = quick_exp2((max[r] - shift[r]) * scale);
      old_max[r] = max[r];
      max[r] = new_max;
    }
    if constexpr (Params::kScoring == Scoring::kRaw)
      subtract_if_large(params.scale, s, old_max, shift);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) sum[r] *= factor[r];
    s.each([&](float& x, int r, int) {
      x = quick_exp2(Params::kScoring == Scoring::kRaw ? fmaf(x, scale, -shift[r] * scale)
                                                       : (x - shift[r]) * scale);
      sum[r] += x;
    });
  }

  // If a row's maximum is large, subtracts it from S now, and leaves a shift of 0.
  template <int kStep>
  OK_INLINE void subtract_if_large(float scale, Accumulator<kRows, kStep>& s,
                                   const float (&old_max)[kOwnRows], float (&shift)[kOwnRows]) {
    bool is_large = false;
#pragma unroll
    for (float each : shift) is_large |= fabsf(each) * scale > kLargeScore;
    if (!__any_sync(0xffffffff, is_large)) return;
    float inverse_scale = reciprocal(scale);
    s.each([&](float& x, int r, int) {
      x = (__fmul_rn(x, scale) - __fmul_rn(shift[r], scale)) * inverse_scale;
    });
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      factor[r] = quick_exp2(below_max(old_max[r], scale, __fmul_rn(shift[r], scale)) * kLog2E);
      shift[r] = 0;
    }
  }

  // Tells whether the latest tile raised the maximum of any of the warp's rows.
  OK_INLINE bool has_new_max() const {
    bool any = false;
#pragma unroll
    for (float each : factor) any |= each != 1;
    return __any_sync(0xffffffff, any);
  }

  // Moves O to the latest maximum.
  template <int kHead>
  OK_INLINE void rescale(Accumulator<kRows, kHead>& o) const {
    o.each([&](float& x, int r, int) { x *= factor[r]; });
  }

  OK_INLINE float row_sum(int r) const { return warp_reduce<4>(sum[r], Plus::combine<float>); }

  template <class Params>
  OK_INLINE float row_max(const Params& params, int r) const {
    return Params::kScoring == Scoring::kRaw ? max[r] * params.scale : max[r];
  }

  // Divides O by the row sums, and saves the statistics of the queries from `first_query` on.
  template <class Params, int kHead>
  OK_INLINE void normalize(const Params& params, const typename Params::Head& h, int first_query,
                           Accumulator<kRows, kHead>& o) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      int query = first_query + o.row(r);
      bool writes = query < params.queries && threadIdx.x % 4 == 0;
      factor[r] = params.finish_row(h, query, row_max(params, r), row_sum(r), writes);
    }
    rescale(o);
  }
};

// Turns S into P again. The score at (r, c) belongs to query place(r, c), counted from `stats` on,
// and these queries lie in kGroups of BackwardStats.
template <int kGroups, class Params, int kRows, int kStep, class Place>
OK_INLINE void recompute_p(const Params& params, const BackwardStats<float>* stats,
                           Accumulator<kRows, kStep>& s, Place place) {
  auto each = [&](auto f) {
    s.each([&](float& x, int r, int c) {
      x = f(x, stats[kGroups > 1 ? c / 16 : 0], place(r, kGroups > 1 ? c % 16 : c));
    });
  };
  if constexpr (Params::kScoring == Scoring::kRaw) {
    bool is_large = false;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      is_large |= stats[i / 2].max[threadIdx.x % kWarp * 2 + i % 2] != 0;
    if (__any_sync(0xffffffff, is_large)) {
      float inverse_scale = reciprocal(params.scale);
      each([&](float x, const auto& own, int at) {
        return own.max[at] == 0 ? x : below_max(x, params.scale, own.max[at]) * inverse_scale;
      });
    }
    each([&](float x, const auto& own, int at) {
      return quick_exp2(fmaf(x, exp2_scale(params), -own.log_sum[at]));
    });
  } else {
    // Should S differ from the forward pass's in its last bit, P must still not exceed 1.
    each([&](float x, const auto& own, int at) {
      return __saturatef(quick_exp2((x - own.max[at]) * kLog2E)) * own.inverse_sum[at];
    });
  }
}

}  // namespace ok
