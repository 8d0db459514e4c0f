// A call of attention as a set of heads, with any strides. problem.py builds it.
//
//   Forward    S = scale Q K^T + mask     P = softmax(S)         O = P V
//   Backward   dP = dO V^T                D = rowsum(dO * O)     dS = P * (dP - D)
//              dV = P^T dO                dQ = scale dS K        dK = scale dS^T Q
//
// Dropout multiplies P by 0 or by 1 / (1 - rate) in O and in dV, and does the same to dP.
#pragma once
#include "dropout.h"
#include "elementary.h"
#include "indexing.h"
#include "matrix.h"

namespace ok {

enum class Masking {
  kNone,
  kKeys,  // The mask is the same for every query.
  kFull,
};

// What a kernel is compiled for, beside its types and sizes.
template <Masking kHowMasked, bool kIsScaledLate, bool kIsBounded, bool kHasDropout>
struct Form {
  static constexpr Masking kMasking = kHowMasked;
  static constexpr bool kMasks = kMasking != Masking::kNone;
  // The scale is positive and nothing is added, so it can wait for the exponential.
  static constexpr bool kScalesLate = kIsScaledLate;
  static constexpr bool kBounded = kIsBounded;  // There may be a window, or key lengths.
  static constexpr bool kDrops = kHasDropout;
};

// Query i sees the keys from i - left to i + right, of the first `keys`.
// A causal mask has right = 0.
template <bool kBounded>
struct Band {
  int queries, keys, left, right;

  OK_INLINE int first_key(int query) const { return kBounded ? larger(0, query - left) : 0; }
  OK_INLINE int end_of_keys(int query) const {
    return query < keys - right ? query + right + 1 : keys;
  }
  OK_INLINE int first_query(int key) const { return larger(0, key - right); }
  OK_INLINE int end_of_queries(int key) const {
    return kBounded && key < queries - left ? key + left + 1 : queries;
  }
  OK_INLINE bool holds(int query, int key) const {
    return key < end_of_keys(query) && (!kBounded || key >= query - left);
  }
  // Tells whether a whole tile of S lies inside.
  OK_INLINE bool holds(int query, int rows, int key, int columns) const {
    return key + columns <= end_of_keys(query) && key >= first_key(query + rows - 1);
  }
};

// What the backward pass needs to know of 64 queries. Past the last query, P comes out as 0.
template <class W>
struct BackwardStats {
  // P = e^(S - max) inverse_sum. For 16-bit types, P = 2^((S - max) log2(e) - log_sum), and `max`
  // is 0 unless it is too large to be folded into `log_sum`.
  W max[64];
  union {
    W inverse_sum[64], log_sum[64];
  };
  W delta[64];  // D
};

// Rows of q and k have `qk_size` elements and rows of v `v_size`, both at most kHeadSize.
template <class T, class M, class TheForm, int kHeadSize, class Outer, class Inner>
struct Attention : TheForm {
  using Stored = T;
  using Mask = M;
  using W = Wide<T>;
  static constexpr int kHead = kHeadSize;

  // Each head has an offset in every one of these, in this order, and a number.
  enum Place {
    kQ,
    kK,
    kV,
    kMask,
    kDout = 6,
    kBackwardStats = 11,
    kMaskTiles,
    kNumber = 14,
    kPlaces
  };
  // A matrix that the call does not have is null.
  struct Head {
    Matrix<const T> q, k, v;
    Matrix<const M> mask;
    Matrix<T> out;
    Matrix<W> stats;
    Matrix<const T> dout;
    Matrix<T> dq, dk, dv;
    Matrix<M> dmask;
    Matrix<W> backward_stats;
    Matrix<const u8> mask_tiles;   // see cuda/mask_tiles.cuh
    Matrix<const int> key_length;  // An int64 has its upper half in a second column.
    i64 number;

    OK_INLINE BackwardStats<W>* backward_stats_of(int query) const {
      return reinterpret_cast<BackwardStats<W>*>(backward_stats.data) + query / 64;
    }
  };

  Head first;
  Outer outer;
  // The members of a group share their keys and values, or for the mask's gradient their mask.
  Inner inner;
  const u64* seed;
  W scale, keep_scale;
  int queries, keys, qk_size, v_size, left, right;
  u32 drop_threshold;

  // offset(place) returns the head's offset in that place.
  template <class Offset>
  OK_INLINE Head head_at(Offset offset) const {
    Head h = first;
    int at = 0;
    auto move = [&](auto&... matrices) { ((matrices.data += offset(at++)), ...); };
    move(h.q, h.k, h.v, h.mask, h.out, h.stats, h.dout, h.dq, h.dk, h.dv, h.dmask, h.backward_stats,
         h.mask_tiles, h.key_length);
    h.number = offset(kNumber);
    return h;
  }

  OK_INLINE Head head(i64 group, i64 member) const {
    auto a = outer.offsets(group), b = inner.offsets(member);
    return head_at([&](int at) { return a[at] + b[at]; });
  }

  template <class Number>
  OK_INLINE Head head(Number number) const {
    Number members = inner.count, group = members == 1 ? number : number / members;
    return head(group, number - group * members);
  }
  OK_INLINE i64 heads() const { return outer.count * inner.count; }

  OK_INLINE int keys_of(const Head& h) const {
    if (!TheForm::kBounded || !first.key_length.data) return keys;
    int low = h.key_length(0, 0),
        high = first.key_length.column_step ? h.key_length(0, 1) : low >> 31;
    return high < 0 ? 0 : high > 0 ? keys : smaller<u32>(low, keys);
  }
  OK_INLINE Band<TheForm::kBounded> band(int own_keys) const {
    return {queries, TheForm::kBounded ? own_keys : keys, left, right};
  }
  OK_INLINE auto band(const Head& h) const { return band(keys_of(h)); }

  OK_INLINE Dropout dropout(const Head& h) const {
    return TheForm::kDrops ? Dropout::of(*seed, h.number, drop_threshold) : Dropout{};
  }
  // Returns what dropout multiplies one weight by.
  OK_INLINE W dropout_factor(const Dropout& dropout, int query, int key) const {
    return !TheForm::kDrops ? 1 : dropout.keeps(query, key) ? keep_scale : 0;
  }

  // Returns what a row of the mask adds to a key's score.
  OK_INLINE W bias(const M* mask_row, int key) const {
    if constexpr (!TheForm::kMasks) {
      return 0;
    } else if constexpr (kSame<M, bool>) {
      return mask_row[key * first.mask.column_step] ? 0 : -infinity<W>();
    } else {
      return widen(mask_row[key * first.mask.column_step]);
    }
  }

  // Keeps a query's statistics if they are wanted, and returns what to multiply its row by.
  OK_INLINE W finish_row(const Head& h, int query, W max, W sum, bool keep = true) const {
    W inverse_sum = sum == 0 ? 0 : 1 / sum;
    if (keep && first.stats.data) {
      h.stats(query, 0) = sum == 0 ? 0 : max;
      h.stats(query, 1) = inverse_sum;
    }
    return TheForm::kDrops ? inverse_sum * keep_scale : inverse_sum;
  }
};

// Returns what to subtract from S before the exponential: its maximum, or 0 if all is masked.
template <class W, class V>
OK_INLINE V or_zero(V max) {
  return max == -infinity<W>() ? V{} : max;
}

}  // namespace ok
