// out = softmax(scale q k^T + mask) v for each head, with any strides. problem.py builds it.
#pragma once
#include "elementary.h"
#include "indexing.h"

namespace ok {

// How a product of q and k becomes a score.
enum class Scoring {
  kRaw,       // not at all: the scale is positive, so it can wait for the exponential
  kScaled,    // times the scale
  kKeyMask,   // and plus a number for each key
  kFullMask,  // or one for each query and key
};

template <class T>
struct Matrix {
  T* data;
  i64 row_step, column_step;
  OK_INLINE T* row(i64 i) const { return data + i * row_step; }
  OK_INLINE T& operator()(i64 i, i64 j) const { return data[i * row_step + j * column_step]; }
};

// What the backward pass notes down for 64 queries before it starts. With them,
//   weight = e^(score - top) inverse,  and the score's gradient = weight (grad . v - mean).
// Under kRaw, weight = 2^(unit score - top). Past the last query, weights come out as 0.
template <class W>
struct Notes {
  W top[64], inverse[64], mean[64];
};

// Rows of q and k have `depth` elements and rows of v `width`, both at most kHeadSize.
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
    Matrix<const T> grad;
    Matrix<T> dq, dk, dv;
    Matrix<M> dmask;
    Matrix<W> noted;

    OK_INLINE Notes<W>* notes(int query) const {
      return reinterpret_cast<Notes<W>*>(noted.data) + query / 64;
    }
  };

  Head first;
  Outer outer;
  Inner inner;  // heads that share their keys and values; for the mask's gradient, their mask
  W scale;
  int queries, keys, depth, width, causal;

  OK_INLINE Head head(i64 group, i64 member) const {
    auto a = outer.offsets(group), b = inner.offsets(member);
    Head h = first;
    int at = 0;
    auto move = [&](auto&... matrices) { ((matrices.data += a[at] + b[at], ++at), ...); };
    move(h.q, h.k, h.v, h.mask, h.out, h.stats, h.grad, h.dq, h.dk, h.dv, h.dmask, h.noted);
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

  // What a row of the mask adds to a key's score.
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
  OK_INLINE W conclude(const Head& h, int query, W top, W sum, bool keep = true) const {
    W inverse = sum == 0 ? 0 : 1 / sum;
    if (keep && first.stats.data)
      h.stats(query, 0) = sum == 0 ? 0 : top, h.stats(query, 1) = inverse;
    return inverse;
  }
};

// What to subtract from scores before the exponential: their top, unless all of them are masked.
template <class W, class V>
OK_INLINE V or_zero(V top) {
  return top == -infinity<W>() ? V{} : top;
}

}  // namespace ok
