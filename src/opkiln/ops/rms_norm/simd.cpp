// Rows on all threads, in dense pieces. The second pass over a row finds it in the cache.
//
// The weight's gradient is summed in a fixed number of parts, whatever the number of threads.
#include "simd.h"
#include "parallel.h"
#include "places.h"

namespace ok {

constexpr i64 kPiece = 4096;

// One row, as runs of wide values. A row of one piece is converted only once.
template <class Rows>
struct Pieces {
  using W = Wide<typename Rows::Stored>;
  const Rows& rows;
  typename Rows::Row row;
  const W *x, *w, *g;
  alignas(64) W buffers[4][kPiece];

  explicit Pieces(const Rows& all) : rows(all) {}

  // Calls body(begin, n) with x, w and g at each piece in turn.
  template <class Body>
  OK_INLINE void each(bool is_first_pass, Body body) {
    for (i64 begin = 0; begin < rows.length; begin += kPiece) {
      i64 n = smaller(kPiece, rows.length - begin);
      auto read = [&](auto t) { return read_run(row.at(t, begin), row.steps[t], n, buffers[t]); };
      if (is_first_pass || n < rows.length) {
        x = read(kX);
        w = read(kWeight);
        if constexpr (Rows::kInputs == 3) g = read(kGrad);
      }
      body(begin, n);
    }
  }

  template <class... Runs>
  static OK_INLINE W sum_of_products(i64 n, Runs... runs) {
    auto product = [=](i64 i, auto like) { return (load_like(like, runs + i) * ...); };
    return fold(n, W(0), product, [](auto a, auto b) { return a + b; });
  }

  template <class Value>
  OK_INLINE void write(i64 begin, i64 n, Value value) {
    write_run(row.at(kOut, begin), row.steps[0], n, buffers[0], value);
  }
};

template <class Rows, class W = Wide<typename Rows::Stored>>
void rms_norm_simd(Rows rows, W eps) {
  parallel_for(rows.space.count, rows.length, [&](i64 first, i64 end) {
    Pieces<Rows> p(rows);
    for (i64 position = first; position < end; ++position) {
      p.row = rows[position];
      double squares = 0;
      p.each(true, [&](i64, i64 n) { squares += p.sum_of_products(n, p.x, p.x); });
      W r = 1 / __builtin_sqrt(squares / rows.length + eps);
      p.each(false, [&](i64 begin, i64 n) {
        p.write(begin, n, [r, x = p.x, w = p.w](i64 i) { return x[i] * r * w[i]; });
      });
    }
  });
}

template <class Rows, class T = typename Rows::template StoredAt<kWeight>, class W = Wide<T>>
void rms_norm_grad_simd(Rows rows, W eps, T* dw, double* partials, i64 parts) {
  i64 count = rows.space.count, length = rows.length;
  parallel_for(parts, count / parts * length, [&](i64 first, i64 end) {
    Pieces<Rows> p(rows);
    for (i64 part = first; part < end; ++part) {
      double* own = partials + part * length;
      for (i64 i = 0; i < length; ++i) own[i] = 0;
      for (i64 position = count * part / parts; position < count * (part + 1) / parts; ++position) {
        p.row = rows[position];
        double squares = 0, dot = 0;
        p.each(true, [&](i64, i64 n) {
          squares += p.sum_of_products(n, p.x, p.x);
          dot += p.sum_of_products(n, p.g, p.w, p.x);
        });
        W r = 1 / __builtin_sqrt(squares / length + eps), mean = dot * r / length;
        p.each(false, [&](i64 begin, i64 n) {
          const W *x = p.x, *w = p.w, *g = p.g;
          p.write(begin, n, [=](i64 i) { return r * (g[i] * w[i] - x[i] * r * mean); });
          OK_SIMD for (i64 i = 0; i < n; ++i) own[begin + i] += g[i] * (x[i] * r);
        });
      }
    }
  });
  for (i64 part = 1; part < parts; ++part) {
    OK_SIMD for (i64 i = 0; i < length; ++i) partials[i] += partials[part * length + i];
  }
  for (i64 i = 0; i < length; ++i) dw[i] = narrow<T>(partials[i]);
}

}  // namespace ok
