// A few queries on the CPU, as in decoding. They would leave most of a panel's lanes idle, so here
// the lanes run along the head instead, and the queries of a group share each key that is read.
#include "parallel.h"
#include "problem.h"
#include "simd.h"

namespace ok {

constexpr int kRows = 8, kKeys = 64;

template <class P>
struct FewQueries {
  using W = typename P::W;
  using V = Simd<W>;
  static constexpr int kLanes = kSimdBytes / sizeof(W), kVectors = P::kHead / kLanes;

  struct Query {
    V q[kVectors], out[kVectors];
    W top, sum;
    const typename P::Mask* mask;
    int number;
  } queries[kRows];
  V k[kKeys][kVectors], v[kKeys][kVectors];

  // Rows of kHead wide values: the tensor's own where it has such, and else copies.
  template <class T>
  static OK_INLINE Matrix<const W> read(V (*buffer)[kVectors], Matrix<const T> from, int first,
                                        int count, int width) {
    if (is_direct<T>(from.column_step) && width == P::kHead)
      return {reinterpret_cast<const W*>(from.row(first)), from.row_step, 1};
    for (int j = 0; j < count; ++j) {
      W* to = reinterpret_cast<W*>(buffer[j]);
      gather(to, from.row(first + j), from.column_step, width);
      for (int d = width; d < P::kHead; ++d) to[d] = 0;
    }
    return {reinterpret_cast<const W*>(buffer), P::kHead, 1};
  }

  static void add(const P& p, Query& own, Matrix<const W> k, Matrix<const W> v, int key,
                  int count) {
    W weights[kKeys], before = own.top;
    auto plus = [](auto a, auto b) { return a + b; };
    for (int j = 0; j < count; ++j) {
      V products = {};
#pragma GCC unroll 16
      for (int d = 0; d < kVectors; ++d) products += own.q[d] * load_simd<V>(k.row(j) + d * kLanes);
      weights[j] = fold_lanes<W, kLanes>(products, plus) + p.bias(own.mask, key + j);
      own.top = quick_max(weights[j], own.top);
    }
    W shift = or_zero<W>(own.top), decay = exp(before - shift);
    auto weigh = [&](i64 j, auto like) {
      auto weight = exp_without_overflow<W>(load_like(like, weights + j) - shift);
      store_simd(weights + j, weight);
      return weight;
    };
    own.sum = own.sum * decay + fold(count, W(0), weigh, plus);

    constexpr int kHeld = kVectors % 8 ? kVectors % 4 ? 2 : 4 : 8;
    for (int d = 0; d < kVectors; d += kHeld) {
      V sums[kHeld] = {};
      for (int j = 0; j < count; ++j) {
#pragma GCC unroll 8
        for (int e = 0; e < kHeld; ++e)
          sums[e] += weights[j] * load_simd<V>(v.row(j) + (d + e) * kLanes);
      }
      for (int e = 0; e < kHeld; ++e) own.out[d + e] = own.out[d + e] * decay + sums[e];
    }
  }

  // A group's rows are all the queries of all its heads.
  void run(const P& p, i64 group, i64 first, int count) {
    int end = 0;
    for (int i = 0; i < count; ++i) {
      auto h = p.head(group, (first + i) / p.queries);
      int number = (first + i) % p.queries;
      queries[i] = {{}, {}, -infinity<W>(), 0, h.mask.row(number), number};
      for (int d = 0; d < p.depth; ++d)
        queries[i].q[d / kLanes][d % kLanes] = widen(h.q(number, d)) * p.scale;
      end = larger(end, p.keys_seen(number));
    }
    auto shared = p.head(group, 0);
    for (int key = 0; key < end; key += kKeys) {
      int rows = smaller(kKeys, end - key);
      auto keys = read(k, shared.k, key, rows, p.depth),
           values = read(v, shared.v, key, rows, p.width);
      for (int i = 0; i < count; ++i) {
        int seen = smaller(rows, p.keys_seen(queries[i].number) - key);
        if (seen > 0) add(p, queries[i], keys, values, key, seen);
      }
    }
    for (int i = 0; i < count; ++i) {
      auto h = p.head(group, (first + i) / p.queries);
      const Query& own = queries[i];
      W inverse = p.conclude(h, own.number, own.top, own.sum);
      for (int d = 0; d < p.width; ++d)
        h.out(own.number, d) =
            narrow<typename P::Stored>(own.out[d / kLanes][d % kLanes] * inverse);
    }
  }
};

template <class P>
void attention_few(P p) {
  i64 rows = p.inner.count * p.queries, tiles = ceil_div<i64>(rows, kRows);
  parallel_for(p.outer.count * tiles, rows / tiles * (p.keys + 1) * P::kHead,
               [&](i64 begin, i64 end) {
    FewQueries<P> pass;
    for (i64 item = begin; item < end; ++item) {
      i64 first = item % tiles * kRows;
      pass.run(p, item / tiles, first, smaller<i64>(kRows, rows - first));
    }
  });
}

}  // namespace ok
