// The forward pass on the CPU. A tile of queries stays in the cache while the keys pass by.
//
// The softmax is online: each query keeps its largest score so far. When a block of keys raises it,
// what has been summed is rescaled by e^(old max - new max).
#include "blocks.h"

namespace ok {

template <class Params>
struct Forward : Blocks<Params> {
  using B = Blocks<Params>;
  using B::at, B::kPanel;
  using typename B::V, typename B::W;

  alignas(64) typename B::Column q[Params::kHead], out[Params::kHead + kPanelRows],
      scores[B::kKeys], max, sum;
  alignas(64) typename B::Row k[B::kKeys], v[B::kKeys];

  // Turns a panel of S into P.
  OK_INLINE void exponentiate(int column, int count, W* factor) {
    for (int i = column; i < column + kPanel; i += B::kLanes) {
      V before = at(max + i), highest = before, other = before, total = {};
      for (int j = 0; j < count; j += 2) {
        highest = quick_max(at(scores[j] + i), highest);
        other = quick_max(at(scores[smaller(j + 1, count - 1)] + i), other);
      }
      V shift = or_zero<W>(at(max + i) = quick_max(highest, other));
      for (int j = 0; j < count; ++j)
        total += at(scores[j] + i) = B::exp(at(scores[j] + i) - shift);
      at(factor + i - column) = B::exp(before - shift);
      at(sum + i) = at(sum + i) * at(factor + i - column) + total;
    }
  }

  void run(const Params& params, const typename Params::Head& h, Range queries) {
    B::load_columns(q, h.q, queries, params.qk_size, params.scale);
    __builtin_memset(out, 0, (params.v_size + kPanelRows) * sizeof(out[0]));
    for (int i = 0; i < B::kQueries; ++i) {
      max[i] = -infinity<W>();
      sum[i] = 0;
    }

    auto band = params.band(h);
    int end = band.end_of_keys(queries.first + queries.count - 1);
    for (int key = band.first_key(queries.first); key < end; key += B::kKeys) {
      Range block = {key, smaller(B::kKeys, end - key)};
      B::load_rows(k, h.k, block, params.qk_size);
      B::load_rows(v, h.v, block, params.v_size);
      for (int column = 0; column < queries.count; column += kPanel) {
        int seen =
            smaller(block.count, band.end_of_keys(queries.first + column + kPanel - 1) - key);
        if (seen <= 0) continue;
        alignas(64) W factor[kPanel];
        B::multiply(scores, k, seen, q, column, params.qk_size);
        B::mask(params, h, scores, {key, seen}, queries, column);
        exponentiate(column, seen, factor);
        if constexpr (Params::kDrops) {
          B::draw_dropout(params.dropout(h), {key, seen}, queries, column,
                          [&](int j, int i, bool is_kept) { scores[j][i] *= is_kept; });
        }
        B::add_weighted(out, factor, v, seen, scores, column, params.v_size);
      }
    }

    for (int i = 0; i < queries.count; ++i) {
      W inverse_sum = params.finish_row(h, queries.first + i, max[i], sum[i]);
      auto* row = h.out.row(queries.first + i);
      for (int d = 0; d < params.v_size; ++d)
        row[d] = narrow<typename Params::Stored>(out[d][i] * inverse_sum);
    }
  }
};

template <class Params>
void attention_blocked(Params params) {
  int tiles = ceil_div(params.queries, Blocks<Params>::kQueries);
  i64 work = i64(params.queries / tiles) * (params.keys / 16 + 1) * Params::kHead;
  parallel_for(params.heads() * tiles, work, [&](i64 begin, i64 end) {
    Forward<Params> pass;
    for (i64 item = begin; item < end; ++item)
      pass.run(params, params.head(item / tiles),
               pass.queries_of(params, from_both_ends(item % tiles, tiles)));
  });
}

}  // namespace ok
