// The forward pass on the CPU. A tile of queries stays in the cache while the keys pass by.
//
// The softmax is online: each query keeps the top score so far, and when a block of keys raises it,
// what has been summed decays by e^(old top - new top).
#include "blocks.h"

namespace ok {

template <class P>
struct Forward : Blocks<P> {
  using B = Blocks<P>;
  using B::at, B::kPanel;
  using typename B::V, typename B::W;

  alignas(64) typename B::Column q[P::kHead], out[P::kHead + kPanelRows], scores[B::kKeys], top,
      sum;
  alignas(64) typename B::Row k[B::kKeys], v[B::kKeys];

  // Turns a panel's scores into weights.
  OK_INLINE void weigh(int column, int count, W* decay) {
    for (int i = column; i < column + kPanel; i += B::kLanes) {
      V before = at(top + i), highest = before, other = before, total = {};
      for (int j = 0; j < count; j += 2) {
        highest = quick_max(at(scores[j] + i), highest);
        other = quick_max(at(scores[smaller(j + 1, count - 1)] + i), other);
      }
      V shift = or_zero<W>(at(top + i) = quick_max(highest, other));
      for (int j = 0; j < count; ++j)
        total += at(scores[j] + i) = B::exp(at(scores[j] + i) - shift);
      at(decay + i - column) = B::exp(before - shift);
      at(sum + i) = at(sum + i) * at(decay + i - column) + total;
    }
  }

  void run(const P& p, const typename P::Head& h, Range queries) {
    B::load_columns(q, h.q, queries, p.depth, p.scale);
    __builtin_memset(out, 0, (p.width + kPanelRows) * sizeof(out[0]));
    for (int i = 0; i < B::kQueries; ++i) top[i] = -infinity<W>(), sum[i] = 0;

    int end = p.keys_seen(queries.first + queries.count - 1);
    for (int key = 0; key < end; key += B::kKeys) {
      Range block = {key, smaller(B::kKeys, end - key)};
      B::load_rows(k, h.k, block, p.depth), B::load_rows(v, h.v, block, p.width);
      for (int column = 0; column < queries.count; column += kPanel) {
        int seen = smaller(block.count, p.keys_seen(queries.first + column + kPanel - 1) - key);
        if (seen <= 0) continue;
        alignas(64) W decay[kPanel];
        B::multiply(scores, k, seen, q, column, p.depth);
        B::mask(p, h, scores, {key, seen}, queries, column);
        weigh(column, seen, decay);
        B::add_weighted(out, decay, v, seen, scores, column, p.width);
      }
    }

    for (int i = 0; i < queries.count; ++i) {
      W inverse = p.conclude(h, queries.first + i, top[i], sum[i]);
      auto* row = h.out.row(queries.first + i);
      for (int d = 0; d < p.width; ++d) row[d] = narrow<typename P::Stored>(out[d][i] * inverse);
    }
  }
};

template <class P>
void attention_blocked(P p) {
  int tiles = ceil_div(p.queries, Blocks<P>::kQueries);
  i64 work = i64(p.queries / tiles) * (p.keys / 16 + 1) * P::kHead;
  parallel_for(p.heads() * tiles, work, [&](i64 begin, i64 end) {
    Forward<P> pass;
    for (i64 item = begin; item < end; ++item)
      pass.run(p, p.head(item / tiles), pass.queries_of(p, from_both_ends(item % tiles, tiles)));
  });
}

}  // namespace ok
