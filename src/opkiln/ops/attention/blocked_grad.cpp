// The backward pass on the CPU. Each block's weights are computed again from the statistics:
//
//   dv += weights^T grad,  ds = weights (grad v^T - mean),  dq += ds k,  dk += ds^T q
#include "blocks.h"

namespace ok {

template <class P>
struct Backward : Blocks<P> {
  using B = Blocks<P>;
  using B::at, B::kPanel;
  using typename B::Column, typename B::Row, typename B::V, typename B::W;
  using Head = typename P::Head;

  alignas(64) Column q[P::kHead], grad[P::kHead], weights[B::kKeys], ds[B::kKeys], top, inverse,
      mean;
  alignas(64) Row k[B::kKeys], v[B::kKeys];

  void load_queries(const P& p, const Head& h, Range queries) {
    B::load_columns(q, h.q, queries, p.depth, p.scale);
    B::load_columns(grad, h.grad, queries, p.width, 1);
    for (int i = 0; i < B::kQueries; ++i) top[i] = inverse[i] = mean[i] = 0;
    for (int i = 0, query = queries.first; i < queries.count; ++i, ++query) {
      top[i] = h.stats(query, 0), inverse[i] = h.stats(query, 1);
      for (int d = 0; d < p.width; ++d) mean[i] += grad[d][i] * widen(h.out(query, d));
    }
  }

  // Computes `weights` and `ds`.
  void differentiate(const P& p, const Head& h, Range queries, Range keys) {
    B::load_rows(k, h.k, keys, p.depth), B::load_rows(v, h.v, keys, p.width);
    for (int column = 0; column < queries.count; column += kPanel) {
      B::multiply(weights, k, keys.count, q, column, p.depth);
      B::multiply(ds, v, keys.count, grad, column, p.width);
      B::mask(p, h, weights, keys, queries, column);
      for (int i = column; i < column + kPanel; i += B::kLanes) {
        V own_top = at(top + i), own_inverse = at(inverse + i), own_mean = at(mean + i);
        for (int j = 0; j < keys.count; ++j) {
          V weight = B::exp(smaller(at(weights[j] + i) - own_top, V{})) * own_inverse;
          at(weights[j] + i) = weight, at(ds[j] + i) = weight * (at(ds[j] + i) - own_mean);
        }
      }
    }
  }
};

template <class P>
struct InputGradients : Backward<P> {
  using B = Blocks<P>;
  using B::kPanel;
  using typename B::Column, typename B::Row, typename B::V, typename B::W;

  alignas(64) Column dq[P::kHead + kPanelRows];
  alignas(64) Row q_rows[B::kQueries], grad_rows[B::kQueries];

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
  void run(const P& p, const typename P::Head& h, Range queries, W* sums) {
    alignas(64) W ones[kPanel];
    for (W& one : ones) one = 1;
    this->load_queries(p, h, queries);
    B::load_rows(q_rows, h.q, queries, p.depth), B::load_rows(grad_rows, h.grad, queries, p.width);
    __builtin_memset(dq, 0, (p.depth + kPanelRows) * sizeof(dq[0]));

    int end = p.keys_seen(queries.first + queries.count - 1);
    for (int key = 0; key < end; key += B::kKeys, sums += B::kKeys * 2 * P::kHead) {
      int count = smaller(B::kKeys, end - key);
      this->differentiate(p, h, queries, {key, count});
      for (int column = 0; column < queries.count; column += kPanel)
        B::add_weighted(dq, ones, this->k, count, this->ds, column, p.depth);
      add_rows(sums, 2 * P::kHead, this->ds, count, q_rows, queries.count, p.depth);
      add_rows(sums + P::kHead, 2 * P::kHead, this->weights, count, grad_rows, queries.count,
               p.width);
    }
    for (int i = 0; i < queries.count; ++i) {
      auto* row = h.dq.row(queries.first + i);
      for (int d = 0; d < p.depth; ++d) row[d] = narrow<typename P::Stored>(dq[d][i] * p.scale);
    }
  }
};

// A group's tiles of queries are dealt out to `parts` that each have their own sums of dk and dv.
// Their number does not depend on the threads, so neither does the result.
template <class P>
void attention_blocked_grad(P p, typename P::W* sums, i64 parts) {
  using W = typename P::W;
  i64 tiles = ceil_div(p.queries, Blocks<P>::kQueries), size = i64(p.keys) * 2 * P::kHead;
  i64 work = p.inner.count * p.queries / parts * (p.keys / 8 + 1) * P::kHead;
  parallel_for(p.outer.count * parts, work + size, [&](i64 begin, i64 end) {
    InputGradients<P> pass;
    for (i64 item = begin; item < end; ++item) {
      __builtin_memset(sums + item * size, 0, size * sizeof(W));
      for (i64 turn = from_both_ends(item % parts, parts); turn < p.inner.count * tiles;
           turn += parts) {
        auto h = p.head(item / parts, turn / tiles);
        pass.run(p, h, pass.queries_of(p, turn % tiles), sums + item * size);
      }
    }
  });
  parallel_for(p.outer.count, parts * size, [&](i64 begin, i64 end) {
    for (i64 group = begin; group < end; ++group) {
      auto h = p.head(group, 0);
      for (i64 key = 0; key < p.keys; ++key) {
        W *total = sums + group * parts * size + key * 2 * P::kHead, buffer[P::kHead];
        for (i64 part = 1; part < parts; ++part) {
          OK_SIMD for (int d = 0; d < 2 * P::kHead; ++d) total[d] += total[part * size + d];
        }
        write_run(h.dk.row(key), 1, p.depth, buffer, [&](i64 d) { return total[d] * p.scale; });
        write_run(h.dv.row(key), 1, p.width, buffer, [&](i64 d) { return total[P::kHead + d]; });
      }
    }
  });
}

// A thread takes a block of the mask's gradient, and sums ds over everything that it was added to.
template <class P>
void attention_blocked_mask_grad(P p) {
  using B = Blocks<P>;
  bool has_rows = p.first.dmask.row_step, has_columns = p.first.dmask.column_step;
  i64 tiles = ceil_div(p.queries, B::kQueries), blocks = ceil_div(p.keys, B::kKeys);
  i64 down = has_rows ? tiles : 1, across = has_columns ? blocks : 1;
  parallel_for(p.outer.count * down * across, kElementsPerThread, [&](i64 begin, i64 end) {
    Backward<P> pass;
    typename B::Column sums[B::kKeys];
    for (i64 item = begin; item < end; ++item) {
      i64 group = item / (down * across), top = item / across % down, left = item % across;
      __builtin_memset(sums, 0, sizeof(sums));
      for (i64 member = 0; member < p.inner.count; ++member) {
        auto h = p.head(group, member);
        for (i64 tile = top; tile < tiles; tile += down) {
          Range queries = B::queries_of(p, tile);
          pass.load_queries(p, h, queries);
          for (i64 key = left * B::kKeys; key < p.keys; key += across * B::kKeys) {
            int count = smaller<i64>(B::kKeys, p.keys - key);
            pass.differentiate(p, h, queries, {int(key), count});
            for (int j = 0; j < count; ++j) {
              for (int i = 0; i < queries.count; ++i)
                sums[has_columns * j][has_rows * i] += pass.ds[j][i];
            }
          }
        }
      }
      auto dmask = p.head(group, 0).dmask;
      int rows = has_rows ? B::queries_of(p, top).count : 1;
      int columns = has_columns ? smaller<i64>(B::kKeys, p.keys - left * B::kKeys) : 1;
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < columns; ++j)
          dmask(top * B::kQueries + i, left * B::kKeys + j) = narrow<typename P::Mask>(sums[j][i]);
      }
    }
  });
}

}  // namespace ok
