// The textbook formulas, a row at a time, for the GPU and the CPU alike. In place of storing the
// scores, they compute each again wherever it is needed.
#pragma once
#include "problem.h"

namespace ok {

template <class Params>
struct Textbook {
  using T = typename Params::Stored;
  using W = typename Params::W;
  const Params& params;
  typename Params::Head h;
  Band<Params::kBounded> band = params.band(h);
  Dropout dropout = params.dropout(h);

  template <class A, class B>
  static OK_INLINE W dot(Matrix<A> a, int i, Matrix<B> b, int j, int n) {
    W sum = 0;
    for (int d = 0; d < n; ++d) sum += widen(a(i, d)) * widen(b(j, d));
    return sum;
  }

  OK_INLINE W score(int i, int j) const {
    return dot(h.q, i, h.k, j, params.qk_size) * params.scale + params.bias(h.mask.row(i), j);
  }

  OK_INLINE void output(int i) const {
    W max = -infinity<W>(), sum = 0, row[Params::kHead] = {};
    int begin = band.first_key(i), end = band.end_of_keys(i);
    for (int j = begin; j < end; ++j) max = quick_max(max, score(i, j));
    for (int j = begin; j < end; ++j) {
      W probability = exp(score(i, j) - or_zero<W>(max));
      sum += probability;
      if (Params::kDrops && !dropout.keeps(i, j)) probability = 0;
      for (int d = 0; d < params.v_size; ++d) row[d] += probability * widen(h.v(j, d));
    }
    W inverse_sum = params.finish_row(h, i, max, sum);
    for (int d = 0; d < params.v_size; ++d) h.out(i, d) = narrow<T>(row[d] * inverse_sum);
  }

  OK_INLINE W probability(int i, int j) const {
    return exp(smaller<W>(score(i, j) - h.stats(i, 0), 0)) * h.stats(i, 1);
  }

  // dS = P (dP - D), where dP = dO . v and D = dO . O.
  OK_INLINE W score_gradient(int i, int j) const {
    W dp = dot(h.dout, i, h.v, j, params.v_size) * params.dropout_factor(dropout, i, j);
    return probability(i, j) * (dp - dot(h.dout, i, h.out, i, params.v_size));
  }
};

template <class Params>
OK_INLINE void output_row(const Params& params, i64 number) {
  Textbook<Params>{params, params.head(number / params.queries)}.output(number % params.queries);
}

template <class Params>
OK_INLINE void query_gradient(const Params& params, i64 number) {
  Textbook<Params> at{params, params.head(number / params.queries)};
  int i = number % params.queries;
  typename Params::W dq[Params::kHead] = {};
  for (int j = at.band.first_key(i); j < at.band.end_of_keys(i); ++j) {
    auto ds = at.score_gradient(i, j);
    for (int d = 0; d < params.qk_size; ++d) dq[d] += ds * widen(at.h.k(j, d));
  }
  for (int d = 0; d < params.qk_size; ++d)
    at.h.dq(i, d) = narrow<typename Params::Stored>(dq[d] * params.scale);
}

template <class Params>
OK_INLINE void key_gradients(const Params& params, i64 number) {
  int j = number % params.keys;
  typename Params::W dk[Params::kHead] = {}, dv[Params::kHead] = {};
  for (i64 member = 0; member < params.inner.count; ++member) {
    Textbook<Params> at{params, params.head(number / params.keys, member)};
    for (int i = at.band.first_query(j); j < at.band.keys && i < at.band.end_of_queries(j); ++i) {
      auto probability = at.probability(i, j) * params.dropout_factor(at.dropout, i, j);
      auto ds = at.score_gradient(i, j);
      for (int d = 0; d < params.qk_size; ++d) dk[d] += ds * widen(at.h.q(i, d));
      for (int d = 0; d < params.v_size; ++d) dv[d] += probability * widen(at.h.dout(i, d));
    }
  }
  auto h = params.head(number / params.keys, 0);
  for (int d = 0; d < params.qk_size; ++d)
    h.dk(j, d) = narrow<typename Params::Stored>(dk[d] * params.scale);
  for (int d = 0; d < params.v_size; ++d) h.dv(j, d) = narrow<typename Params::Stored>(dv[d]);
}

// One element of the mask's gradient: the sum over every score that the element was added to.
template <class Params>
OK_INLINE void mask_gradient(const Params& params, i64 number) {
  int rows = params.first.dmask.row_step ? params.queries : 1,
      columns = params.first.dmask.column_step ? params.keys : 1;
  int row = number / columns % rows, column = number % columns;
  i64 group = number / columns / rows;
  typename Params::W sum = 0;
  for (i64 member = 0; member < params.inner.count; ++member) {
    Textbook<Params> at{params, params.head(group, member)};
    for (i64 i = row; i < params.queries; i += rows) {
      for (i64 j = column; j < params.keys; j += columns) {
        if (at.band.holds(i, j)) sum += at.score_gradient(i, j);
      }
    }
  }
  params.head(group, 0).dmask(row, column) = narrow<typename Params::Mask>(sum);
}

#ifdef __CUDACC__

template <class Params, void (*kItem)(const Params&, i64)>
__global__ void attention_naive(Params params, i64 count) {
  i64 number = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (number < count) kItem(params, number);
}

#else

template <class Params, void (*kItem)(const Params&, i64)>
void attention_naive(Params params, i64 count) {
  for (i64 number = 0; number < count; ++number) kItem(params, number);
}

#endif

}  // namespace ok
