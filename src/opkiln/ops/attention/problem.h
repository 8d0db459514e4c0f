// A call of attention as a set of heads, with any strides. problem.py builds it.
//
//   Forward    S = scale Q K^T + mask     P = softmax(S)         O = P V
//   Backward   dP = dO V^T                D = rowsum(dO * O)     dS = P * (dP - D)
//              dV = P^T dO                dQ = scale dS K        dK = scale dS^T Q
#pragma once
#include "elementary.h"
#include "indexing.h"
#include "matrix.h"

namespace ok {

// How a product of q and k becomes a score.
enum class Scoring {
  kRaw,       // It is left as it is. The scale is positive, and is applied in the exponential.
  kScaled,    // It is multiplied by the scale.
  kKeyMask,   // It is scaled, and a number for its key is added.
  kFullMask,  // It is scaled, and a number for its query and key is added.
};

// What the backward pass needs to know of 64 queries. Past the last query, P comes out as 0.
template <class W>
struct BackwardStats {
  // P = e^(S - max) inverse_sum. Under kRaw, P = 2^((S - max) log2(e) - log_sum), and `max` is 0
  // unless it is too large to be folded into `log_sum`.
  W max[64];
  union {
    W inverse_sum[64], log_sum[64];
  };
  W delta[64];  // D
};

// Rows of q and k have `qk_size` elements and rows of v `v_size`, both at most kHeadSize.
template <class T, class M, Scoring kHowScored, int kHeadSize, class Outer, class Inner>
struct Attention {
  using Stored = T;
  using Mask = M;
  using W = Wide<T>;
  static constexpr Scoring kScoring = kHowScored;
  static constexpr int kHead = kHeadSize;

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

    OK_INLINE BackwardStats<W>* backward_stats_of(int query) const {
      return reinterpret_cast<BackwardStats<W>*>(backward_stats.data) + query / 64;
    }
  };

  Head first;
  Outer outer;
  // The members of a group share their keys and values, or for the mask's gradient their mask.
  Inner inner;
  W scale;
  int queries, keys, qk_size, v_size, causal;

  OK_INLINE Head head(i64 group, i64 member) const {
    auto a = outer.offsets(group), b = inner.offsets(member);
    Head h = first;
    int at = 0;
    auto move = [&](auto&... matrices) { ((matrices.data += a[at] + b[at], ++at), ...); };
    move(h.q, h.k, h.v, h.mask, h.out, h.stats, h.dout, h.dq, h.dk, h.dv, h.dmask,
         h.backward_stats);
    return h;
  }

  OK_INLINE Head head(i64 number) const {
    i64 group = inner.count == 1 ? number : number / inner.count;
    return head(group, number - group * inner.count);
  }
  OK_INLINE i64 heads() const { return outer.count * inner.count; }

  // A query sees this many keys, and a key is seen from this query on.
  OK_INLINE int keys_seen(int query) const { return causal ? smaller(keys, query + 1) : keys; }
  OK_INLINE int first_query(int key) const { return causal ? key : 0; }

  // Returns what a row of the mask adds to a key's score.
  OK_INLINE W bias(const M* mask_row, int key) const {
    if constexpr (kScoring == Scoring::kRaw || kScoring == Scoring::kScaled) {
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
    return inverse_sum;
  }
};

// Returns what to subtract from S before the exponential: its maximum, or 0 if all is masked.
template <class W, class V>
OK_INLINE V or_zero(V max) {
  return max == -infinity<W>() ? V{} : max;
}

}  // namespace ok
