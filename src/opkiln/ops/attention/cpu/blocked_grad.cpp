// The backward pass on the CPU. Each block of P is computed again from the saved statistics;
// problem.h has the formulas.
#include "blocks.h"

namespace ok {

template <class Params>
struct Backward : Blocks<Params> {
  using B = Blocks<Params>;
  using B::at, B::kPanel;
  using typename B::Column, typename B::Row, typename B::V, typename B::W;
  using Head = typename Params::Head;

  alignas(64) Column q[Params::kHead], dout[Params::kHead], p[B::kKeys], ds[B::kKeys], max,
      inverse_sum, delta;
  alignas(64) Row k[B::kKeys], v[B::kKeys];
  alignas(64) W factors[Params::kDrops ? B::kKeys : 1][kPanel];  // of dropout

  void load_queries(const Params& params, const Head& h, Range queries) {
    B::load_columns(q, h.q, queries, params.qk_size, params.scale);
    B::load_columns(dout, h.dout, queries, params.v_size, 1);
    for (int i = 0; i < B::kQueries; ++i) max[i] = inverse_sum[i] = delta[i] = 0;
    for (int i = 0, query = queries.first; i < queries.count; ++i, ++query) {
      max[i] = h.stats(query, 0);
      inverse_sum[i] = h.stats(query, 1);
      for (int d = 0; d < params.v_size; ++d) delta[i] += dout[d][i] * widen(h.out(query, d));
    }
  }

  // Computes `p` and `ds`.
  void differentiate(const Params& params, const Head& h, Range queries, Range keys) {
    B::load_rows(k, h.k, keys, params.qk_size);
    B::load_rows(v, h.v, keys, params.v_size);
    for (int column = 0; column < queries.count; column += kPanel) {
      B::multiply(p, k, keys.count, q, column, params.qk_size);
      B::multiply(ds, v, keys.count, dout, column, params.v_size);
      B::mask(params, h, p, keys, queries, column);
      if constexpr (Params::kDrops) {
        B::draw_dropout(params.dropout(h), keys, queries, column, [&](int j, int i, bool is_kept) {
          factors[j][i - column] = is_kept * params.keep_scale;
        });
      }
      for (int i = column; i < column + kPanel; i += B::kLanes) {
        V own_max = at(max + i), own_inverse = at(inverse_sum + i), own_delta = at(delta + i);
        for (int j = 0; j < keys.count; ++j) {
          V weight = B::exp(smaller(at(p[j] + i) - own_max, V{})) * own_inverse;
          V factor = Params::kDrops ? at(factors[j] + i - column) : V{} + 1;
          at(p[j] + i) = weight * factor;
          at(ds[j] + i) = weight * (at(ds[j] + i) * factor - own_delta);
        }
      }
    }
  }
};

template <class Params>
struct InputGradients : Backward<Params> {
  using B = Blocks<Params>;
  using B::kPanel;
  using typename B::Column, typename B::Row, typename B::V, typename B::W;

  alignas(64) Column dq[Params::kHead + kPanelRows];
  alignas(64) Row q_rows[B::kQueries], dout_rows[B::kQueries];

  // to += factors rows, where `to` has a row of `pitch` sums for each key.
  static __attribute__((noinline)) void add_rows(W* to, int pitch, const Column* factors, int keys,
                                                 const Row* rows, int queries, int width) {
    for (int d = 0; d < width; d += kPanel) {
      for (int j = 0; j < keys; j += kPanelRows) {
        multiply_panels<kPanelRows, B::kAcross, 1, B::kAlong>(factors[j], rows[0] + d, queries,
                                                              [&](int row, int column, V sums) {
          W* total = to + (j + row) * pitch + d + column;
          if (j + row < keys && d + column < width) store_simd(total, load_simd<V>(total) + sums);
        });
      }
    }
  }

  // `sums` holds dk and then dv for each key, kHead of each.
  void run(const Params& params, const typename Params::Head& h, Range queries, W* sums) {
    alignas(64) W ones[kPanel];
    for (W& one : ones) one = 1;
    this->load_queries(params, h, queries);
    B::load_rows(q_rows, h.q, queries, params.qk_size);
    B::load_rows(dout_rows, h.dout, queries, params.v_size);
    __builtin_memset(dq, 0, (params.qk_size + kPanelRows) * sizeof(dq[0]));

    auto band = params.band(h);
    int begin = band.first_key(queries.first),
        end = band.end_of_keys(queries.first + queries.count - 1);
    sums += i64(begin) * 2 * Params::kHead;
    for (int key = begin; key < end; key += B::kKeys, sums += B::kKeys * 2 * Params::kHead) {
      int count = smaller(B::kKeys, end - key);
      this->differentiate(params, h, queries, {key, count});
      for (int column = 0; column < queries.count; column += kPanel)
        B::add_weighted(dq, ones, this->k, count, this->ds, column, params.qk_size);
      add_rows(sums, 2 * Params::kHead, this->ds, count, q_rows, queries.count, params.qk_size);
      add_rows(sums + Params::kHead, 2 * Params::kHead, this->p, count, dout_rows, queries.count,
               params.v_size);
    }
    for (int i = 0; i < queries.count; ++i) {
      auto* row = h.dq.row(queries.first + i);
      for (int d = 0; d < params.qk_size; ++d)
        row[d] = narrow<typename Params::Stored>(dq[d][i] * params.scale);
    }
  }
};

// A group's tiles of queries are dealt out to `parts` that each have their own sums of dk and dv.
// Their number does not depend on the threads, so neither does the result.
template <class Params>
void attention_blocked_grad(Params params, typename Params::W* sums, i64 parts) {
  using W = typename Params::W;
  i64 tiles = ceil_div(params.queries, Blocks<Params>::kQueries),
      size = i64(params.keys) * 2 * Params::kHead;
  i64 work = params.inner.count * params.queries / parts * (params.keys / 8 + 1) * Params::kHead;
  parallel_for(params.outer.count * parts, work + size, [&](i64 begin, i64 end) {
    InputGradients<Params> pass;
    for (i64 item = begin; item < end; ++item) {
      __builtin_memset(sums + item * size, 0, size * sizeof(W));
      for (i64 turn = from_both_ends(item % parts, parts); turn < params.inner.count * tiles;
           turn += parts) {
        auto h = params.head(item / parts, turn / tiles);
        pass.run(params, h, pass.queries_of(params, turn % tiles), sums + item * size);
      }
    }
  });
  parallel_for(params.outer.count, parts * size, [&](i64 begin, i64 end) {
    for (i64 group = begin; group < end; ++group) {
      auto h = params.head(group, 0);
      for (i64 key = 0; key < params.keys; ++key) {
        W *total = sums + group * parts * size + key * 2 * Params::kHead, buffer[Params::kHead];
        for (i64 part = 1; part < parts; ++part) {
          OK_SIMD for (int d = 0; d < 2 * Params::kHead; ++d) total[d] += total[part * size + d];
        }
        write_run(h.dk.row(key), 1, params.qk_size, buffer,
                  [&](i64 d) { return total[d] * params.scale; });
        write_run(h.dv.row(key), 1, params.v_size, buffer,
                  [&](i64 d) { return total[Params::kHead + d]; });
      }
    }
  });
}

// A thread takes a block of the mask's gradient, and sums ds over everything that it was added to.
template <class Params>
void attention_blocked_mask_grad(Params params) {
  using B = Blocks<Params>;
  bool has_rows = params.first.dmask.row_step, has_columns = params.first.dmask.column_step;
  i64 tiles = ceil_div(params.queries, B::kQueries), blocks = ceil_div(params.keys, B::kKeys);
  i64 down = has_rows ? tiles : 1, across = has_columns ? blocks : 1;
  parallel_for(params.outer.count * down * across, kElementsPerThread, [&](i64 begin, i64 end) {
    Backward<Params> pass;
    typename B::Column sums[B::kKeys];
    for (i64 item = begin; item < end; ++item) {
      i64 group = item / (down * across), tile_row = item / across % down, left = item % across;
      __builtin_memset(sums, 0, sizeof(sums));
      for (i64 member = 0; member < params.inner.count; ++member) {
        auto h = params.head(group, member);
        for (i64 tile = tile_row; tile < tiles; tile += down) {
          Range queries = B::queries_of(params, tile);
          pass.load_queries(params, h, queries);
          for (i64 key = left * B::kKeys; key < params.keys_of(h); key += across * B::kKeys) {
            int count = smaller<i64>(B::kKeys, params.keys_of(h) - key);
            pass.differentiate(params, h, queries, {int(key), count});
            for (int j = 0; j < count; ++j) {
              for (int i = 0; i < queries.count; ++i)
                sums[has_columns * j][has_rows * i] += pass.ds[j][i];
            }
          }
        }
      }
      auto dmask = params.head(group, 0).dmask;
      int rows = has_rows ? B::queries_of(params, tile_row).count : 1;
      int columns = has_columns ? smaller<i64>(B::kKeys, params.keys - left * B::kKeys) : 1;
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < columns; ++j)
          dmask(tile_row * B::kQueries + i, left * B::kKeys + j) =
              narrow<typename Params::Mask>(sums[j][i]);
      }
    }
  });
}

}  // namespace ok
