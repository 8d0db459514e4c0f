// The textbook formulas, a row at a time, for the GPU and the CPU alike. In place of storing the
// scores, they compute each again wherever it is needed.
#pragma once
#include "problem.h"

namespace ok {

template <class P>
struct Textbook {
  using T = typename P::Stored;
  using W = typename P::W;
  const P& p;
  typename P::Head h;

  template <class A, class B>
  static OK_INLINE W dot(Matrix<A> a, int i, Matrix<B> b, int j, int n) {
    W sum = 0;
    for (int d = 0; d < n; ++d) sum += widen(a(i, d)) * widen(b(j, d));
    return sum;
  }

  OK_INLINE W score(int i, int j) const {
    return dot(h.q, i, h.k, j, p.depth) * p.scale + p.bias(h.mask.row(i), j);
  }

  OK_INLINE void output(int i) const {
    W top = -infinity<W>(), sum = 0, row[P::kHead] = {};
    for (int j = 0; j < p.keys_seen(i); ++j) top = quick_max(top, score(i, j));
    for (int j = 0; j < p.keys_seen(i); ++j) {
      W weight = exp(score(i, j) - or_zero<W>(top));
      sum += weight;
      for (int d = 0; d < p.width; ++d) row[d] += weight * widen(h.v(j, d));
    }
    W inverse = p.conclude(h, i, top, sum);
    for (int d = 0; d < p.width; ++d) h.out(i, d) = narrow<T>(row[d] * inverse);
  }

  OK_INLINE W weight(int i, int j) const {
    return exp(score(i, j) - h.stats(i, 0)) * h.stats(i, 1);
  }

  // A weight's gradient is grad . v, and their weighted mean over a row is grad . out.
  OK_INLINE W score_gradient(int i, int j) const {
    return weight(i, j) * (dot(h.grad, i, h.v, j, p.width) - dot(h.grad, i, h.out, i, p.width));
  }
};

template <class P>
OK_INLINE void output_row(const P& p, i64 number) {
  Textbook<P>{p, p.head(number / p.queries)}.output(number % p.queries);
}

template <class P>
OK_INLINE void query_gradient(const P& p, i64 number) {
  Textbook<P> at{p, p.head(number / p.queries)};
  int i = number % p.queries;
  typename P::W dq[P::kHead] = {};
  for (int j = 0; j < p.keys_seen(i); ++j) {
    auto ds = at.score_gradient(i, j);
    for (int d = 0; d < p.depth; ++d) dq[d] += ds * widen(at.h.k(j, d));
  }
  for (int d = 0; d < p.depth; ++d) at.h.dq(i, d) = narrow<typename P::Stored>(dq[d] * p.scale);
}

template <class P>
OK_INLINE void key_gradients(const P& p, i64 number) {
  int j = number % p.keys;
  typename P::W dk[P::kHead] = {}, dv[P::kHead] = {};
  for (i64 member = 0; member < p.inner.count; ++member) {
    Textbook<P> at{p, p.head(number / p.keys, member)};
    for (int i = p.first_query(j); i < p.queries; ++i) {
      auto weight = at.weight(i, j), ds = at.score_gradient(i, j);
      for (int d = 0; d < p.depth; ++d) dk[d] += ds * widen(at.h.q(i, d));
      for (int d = 0; d < p.width; ++d) dv[d] += weight * widen(at.h.grad(i, d));
    }
  }
  auto h = p.head(number / p.keys, 0);
  for (int d = 0; d < p.depth; ++d) h.dk(j, d) = narrow<typename P::Stored>(dk[d] * p.scale);
  for (int d = 0; d < p.width; ++d) h.dv(j, d) = narrow<typename P::Stored>(dv[d]);
}

// One element of the mask's gradient: the sum over every score that the element was added to.
template <class P>
OK_INLINE void mask_gradient(const P& p, i64 number) {
  int rows = p.first.dmask.row_step ? p.queries : 1,
      columns = p.first.dmask.column_step ? p.keys : 1;
  int row = number / columns % rows, column = number % columns;
  i64 group = number / columns / rows;
  typename P::W sum = 0;
  for (i64 member = 0; member < p.inner.count; ++member) {
    Textbook<P> at{p, p.head(group, member)};
    for (i64 i = row; i < p.queries; i += rows) {
      for (i64 j = column; j < p.keys; j += columns) sum += at.score_gradient(i, j);
    }
  }
  p.head(group, 0).dmask(row, column) = narrow<typename P::Mask>(sum);
}

#ifdef __CUDACC__

template <class P, void (*kItem)(const P&, i64)>
__global__ void attention_naive(P p, i64 count) {
  i64 number = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (number < count) kItem(p, number);
}

#else

template <class P, void (*kItem)(const P&, i64)>
void attention_naive(P p, i64 count) {
  for (i64 number = 0; number < count; ++number) kItem(p, number);
}

#endif

}  // namespace ok
