// A few queries on the CPU, as in decoding. They would leave most of a panel's lanes idle, so here
// the lanes run along the head instead, and the queries of a group share each key that is read.
#include "../problem.h"
#include "parallel.h"
#include "simd.h"

namespace ok {

constexpr int kRows = 8, kKeys = 64;

template <class Params>
struct FewQueries {
  using W = typename Params::W;
  using V = Simd<W>;
  static constexpr int kLanes = kSimdBytes / sizeof(W), kVectors = Params::kHead / kLanes;

  struct Query {
    V q[kVectors], out[kVectors];
    W max, sum;
    const typename Params::Mask* mask;
    int number;
  } queries[kRows];
  V k[kKeys][kVectors], v[kKeys][kVectors];

  // Rows of kHead wide values: the tensor's own where it has such, and else copies.
  template <class T>
  static OK_INLINE Matrix<const W> read(V (*buffer)[kVectors], Matrix<const T> from, int first,
                                        int count, int width) {
    if (is_direct<T>(from.column_step) && width == Params::kHead)
      return {reinterpret_cast<const W*>(from.row(first)), from.row_step, 1};
    for (int j = 0; j < count; ++j) {
      W* to = reinterpret_cast<W*>(buffer[j]);
      gather(to, from.row(first + j), from.column_step, width);
      for (int d = width; d < Params::kHead; ++d) to[d] = 0;
    }
    return {reinterpret_cast<const W*>(buffer), Params::kHead, 1};
  }

  static void add(const Params& params, Query& own, Matrix<const W> k, Matrix<const W> v, int key,
                  int count) {
    W p[kKeys], before = own.max;
    auto plus = [](auto a, auto b) { return a + b; };
    for (int j = 0; j < count; ++j) {
      V products = {};
#pragma GCC unroll 16
      for (int d = 0; d < kVectors; ++d) products += own.q[d] * load_simd<V>(k.row(j) + d * kLanes);
      p[j] = fold_lanes<W, kLanes>(products, plus) + params.bias(own.mask, key + j);
      own.max = quick_max(p[j], own.max);
    }
    W shift = or_zero<W>(own.max), factor = exp(before - shift);
    auto exponentiate = [&](i64 j, auto like) {
      auto weight = exp_without_overflow<W>(load_like(like, p + j) - shift);
      store_simd(p + j, weight);
      return weight;
    };
    own.sum = own.sum * factor + fold(count, W(0), exponentiate, plus);

    constexpr int kHeld = kVectors % 8 ? kVectors % 4 ? 2 : 4 : 8;
    for (int d = 0; d < kVectors; d += kHeld) {
      V sums[kHeld] = {};
      for (int j = 0; j < count; ++j) {
#pragma GCC unroll 8
        for (int e = 0; e < kHeld; ++e) sums[e] += p[j] * load_simd<V>(v.row(j) + (d + e) * kLanes);
      }
      for (int e = 0; e < kHeld; ++e) own.out[d + e] = own.out[d + e] * factor + sums[e];
    }
  }

  // A group's rows are all the queries of all its heads.
  void run(const Params& params, i64 group, i64 first, int count) {
    auto shared = params.head(group, 0);
    auto band = params.band(shared);
    int end = 0;
    for (int i = 0; i < count; ++i) {
      auto h = params.head(group, (first + i) / params.queries);
      int number = (first + i) % params.queries;
      queries[i] = {{}, {}, -infinity<W>(), 0, h.mask.row(number), number};
      for (int d = 0; d < params.qk_size; ++d)
        queries[i].q[d / kLanes][d % kLanes] = widen(h.q(number, d)) * params.scale;
      end = larger(end, band.end_of_keys(number));
    }
    for (int key = 0; key < end; key += kKeys) {
      int rows = smaller(kKeys, end - key);
      auto keys = read(k, shared.k, key, rows, params.qk_size),
           values = read(v, shared.v, key, rows, params.v_size);
      for (int i = 0; i < count; ++i) {
        int seen = smaller(rows, band.end_of_keys(queries[i].number) - key);
        if (seen > 0) add(params, queries[i], keys, values, key, seen);
      }
    }
    for (int i = 0; i < count; ++i) {
      auto h = params.head(group, (first + i) / params.queries);
      const Query& own = queries[i];
      W inverse_sum = params.finish_row(h, own.number, own.max, own.sum);
      for (int d = 0; d < params.v_size; ++d)
        h.out(own.number, d) =
            narrow<typename Params::Stored>(own.out[d / kLanes][d % kLanes] * inverse_sum);
    }
  }
};

template <class Params>
void attention_few(Params params) {
  i64 rows = params.inner.count * params.queries, tiles = ceil_div<i64>(rows, kRows);
  parallel_for(params.outer.count * tiles, rows / tiles * (params.keys + 1) * Params::kHead,
               [&](i64 begin, i64 end) {
    FewQueries<Params> pass;
    for (i64 item = begin; item < end; ++item) {
      i64 first = item % tiles * kRows;
      pass.run(params, item / tiles, first, smaller<i64>(kRows, rows - first));
    }
  });
}

}  // namespace ok
