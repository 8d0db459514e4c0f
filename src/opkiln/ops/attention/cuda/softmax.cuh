// From S to P: by the online softmax in the forward pass, and again from the saved statistics in
// the backward pass.
#pragma once
#include "accumulator.cuh"

#include "../problem.h"

namespace ok {

constexpr float kLog2E = 1.44269504088896341f;

// The hardware computes powers of 2. For 16-bit types the exponent is folded into one multiply-add,
// S scale - max scale, of which only the second product is rounded. Past kLargeScore that rounding
// would show in P, so the maximum is subtracted first.
template <class Params> constexpr bool kFolds = sizeof(typename Params::Stored) == 2;
constexpr float kLargeScore = 512;

// Returns the part of the scale that is left for the exponential.
template <class Params>
OK_INLINE float late_scale(const Params& params) {
  return Params::kScalesLate ? params.scale : 1;
}

// Subtracts a scaled maximum from a product. Both passes round alike, so their weights agree.
OK_INLINE float below_max(float product, float scale, float max) {
  return fminf(__fmul_rn(product, scale) - max, 0);
}

// Turns one element of Q K^T into a score, which may still lack its late scale.
template <class Params>
OK_INLINE float score(const Params& params, float product) {
  return Params::kScalesLate ? product : __fmul_rn(product, params.scale);
}
template <class Params, class M>
OK_INLINE float score(const Params& params, float product, M mask) {
  if constexpr (kSame<M, bool>) {
    return mask ? score(params, product) : -infinity<float>();
  } else {
    return fmaf(product, params.scale, widen(mask));
  }
}

// Does the same with the mask in global memory.
template <class Params>
OK_INLINE float score(const Params& params, const typename Params::Head& h, float product,
                      int query, int key) {
  if constexpr (!Params::kMasks) return score(params, product);
  int row = Params::kMasking == Masking::kFull ? smaller(query, params.queries - 1) : 0;
  return score(params, product, h.mask(row, smaller(key, params.keys - 1)));
}

// Sets S to -inf outside the band. S starts at `query` and `key`.
template <bool kBounded, int kRows, int kStep>
OK_INLINE void mask_edge(Band<kBounded> band, Accumulator<kRows, kStep>& s, int query, int key) {
  s.each([&](float& x, int r, int c) {
    int own = query + s.row(r), first = key + s.column(0), along = s.column(c) - s.column(0);
    bool is_early = kBounded && along < band.first_key(own) - first;
    if (is_early || along >= band.end_of_keys(own) - first) x = -infinity<float>();
  });
}

// Calls drop(weight) on those that dropout removes, in a tile that starts at `row` and `column`.
template <bool kTransposed, int kRows, int kStep, class Drop>
OK_INLINE void for_each_dropped(const Dropout& dropout, Accumulator<kRows, kStep>& p, int row,
                                int column, Drop drop) {
#pragma unroll
  for (int set = 0; set < kRows * kStep / 128; ++set) {
    int r = set % (kRows / 16) * 2, c = set / (kRows / 16) / 2 * 4 + set / (kRows / 16) % 2;
    int down = row + p.row(r), across = column + p.column(c);
    auto bits = kTransposed ? dropout.draw(across, down) : dropout.draw(down, across);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      int i = e / 2, j = e % 2;
      if (!dropout.keeps(bits, kTransposed ? j : i, kTransposed ? i : j)) drop(p(r + i, c + 2 * j));
    }
  }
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
    float old_max[kOwnRows], shift[kOwnRows], scale = late_scale(params) * kLog2E;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) old_max[r] = max[r];
    s.each([&](float x, int r, int) { max[r] = quick_max(max[r], x); });
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      max[r] = warp_reduce<4>(max[r], [](float a, float b) { return quick_max(a, b); });
      shift[r] = or_zero<float>(max[r]);
      factor[r] = quick_exp2((old_max[r] - shift[r]) * scale);
    }
    if constexpr (kFolds<Params>) subtract_if_large(late_scale(params), s, old_max, shift);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) sum[r] *= factor[r];
    s.each([&](float& x, int r, int) {
      x = quick_exp2(kFolds<Params> ? fmaf(x, scale, -shift[r] * scale) : (x - shift[r]) * scale);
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
    if (!__builtin_expect(__any_sync(0xffffffff, is_large), false)) return;
    float inverse_scale = scale == 1 ? 1 : reciprocal(scale);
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
    return __fmul_rn(max[r], late_scale(params));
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

// Tells whether any query in kGroups of BackwardStats has scores so large that they need a shift.
template <int kGroups, class Params>
OK_INLINE bool has_large_scores(const BackwardStats<float>* stats) {
  bool is_large = false;
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i)
    is_large |= stats[i / 2].max[threadIdx.x % kWarp * 2 + i % 2] != 0;
  return kFolds<Params> && __any_sync(0xffffffff, is_large);
}

// Turns S into P again. The score at (r, c) belongs to query place(r, c), counted from `stats` on,
// and these queries lie in kGroups of BackwardStats.
template <int kGroups, class Params, int kRows, int kStep, class Place>
OK_INLINE void recompute_p(const Params& params, const BackwardStats<float>* stats, bool is_large,
                           Accumulator<kRows, kStep>& s, Place place) {
  auto each = [&](auto f) {
    s.each([&](float& x, int r, int c) {
      x = f(x, stats[kGroups > 1 ? c / 16 : 0], place(r, kGroups > 1 ? c % 16 : c));
    });
  };
  if constexpr (kFolds<Params>) {
    float scale = late_scale(params);
    if (__builtin_expect(is_large, false)) {
      float inverse_scale = scale == 1 ? 1 : reciprocal(scale);
      each([&](float x, const auto& own, int at) {
        return own.max[at] == 0 ? x : below_max(x, scale, own.max[at]) * inverse_scale;
      });
    }
    each([&](float x, const auto& own, int at) {
      return quick_exp2(fmaf(x, scale * kLog2E, -own.log_sum[at]));
    });
  } else {
    // Should S differ from the forward pass's in its last bit, P must still not exceed 1.
    each([&](float x, const auto& own, int at) {
      return __saturatef(quick_exp2((x - own.max[at]) * kLog2E)) * own.inverse_sum[at];
    });
  }
}

// In the backward pass, a weight that dropout removed is marked by its sign. These two read that.
template <class Params>
OK_INLINE float kept(float p) {
  return Params::kDrops && p < 0 ? 0 : p;
}
template <class Params>
OK_INLINE float score_gradient(const Params& params, float p, float dp, float delta) {
  if constexpr (!Params::kDrops) return p * (dp - delta);
  return fabsf(p) * (p < 0 ? -delta : fmaf(dp, params.keep_scale, -delta));
}

}  // namespace ok
