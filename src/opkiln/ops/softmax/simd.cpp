// Softmax along dense rows, in pieces that stay in the cache between their passes.
//
// A piece gets its own maximum, so memory is read once and exp is taken once. When the whole
// row's summary is known, one factor for each piece makes up for the difference.
#include "simd.h"
#ifndef __clang__  // without this, GCC leaves independent chains one after another
#pragma GCC optimize("schedule-insns", "sched-pressure", "no-trapping-math", "fp-contract=fast")
#endif
#include "elementary.h"
#include "parallel.h"
#include "places.h"

namespace ok {

constexpr i64 kPiece = 8192;

template <class W> struct Summary {
  W max;
  double sum;
};

// to[i] = e^(x[i] - max). Returns their sum. Memory would idle meanwhile, so it fetches `next`.
template <class W, class T>
OK_INLINE W exponentiate(W* to, const W* x, i64 n, W max, const T* next) {
  // One exponential is a long chain of dependent steps, so four advance side by side.
  constexpr int kLanes = kSimdBytes / sizeof(W), kStep = 4 * kLanes;
  Simd<W> sums = {};
  i64 i = 0;
  for (; i + kStep <= n; i += kStep) {
    auto exp_at = [&](int j) __attribute__((always_inline)) {
      if (j * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(next + i + j * kLanes, 0, 2);
      return exp_without_overflow<W>(load_simd<Simd<W>>(x + i + j * kLanes) - max);
    };
    Simd<W> a = exp_at(0), b = exp_at(1), c = exp_at(2), d = exp_at(3);
    store_simd(to + i, a);
    store_simd(to + i + kLanes, b);
    store_simd(to + i + 2 * kLanes, c);
    store_simd(to + i + 3 * kLanes, d);
    sums += (a + b) + (c + d);
  }
  W sum = 0;
  for_lanes<W>(n - i, [&](i64 j, auto like) {
    auto e = exp_without_overflow<W>(load_like(like, x + i + j) - max);
    store_simd(to + i + j, e);
    if constexpr (kSame<decltype(e), W>)
      sum += e;
    else
      sums += e;
  });
  return sum + fold_lanes<W, kLanes>(sums, [](auto p, auto q) { return p + q; });
}

template <class Rows>
struct Piece {
  using T = typename Rows::Stored;
  using W = Wide<T>;
  static constexpr bool kForward = Rows::kInputs == 1;

  typename Rows::Row row;
  i64 begin, n;
  const W* inputs[2];  // after `summarize`, the forward pass's first is e^(x - max)
  alignas(64) W buffers[3][kPiece];

  OK_INLINE void open(const Rows& rows, i64 position, i64 index) {
    row = rows[position];
    begin = index * kPiece;
    n = smaller(kPiece, rows.length - begin);
  }

  OK_INLINE void read() {
    auto run_of = [&](auto t) { return read_run(row.at(t, begin), row.steps[t], n, buffers[t]); };
    inputs[0] = run_of(kX);
    if constexpr (!kForward) inputs[1] = run_of(kY);
  }

  // The exponentials go to `kept`.
  __attribute__((noinline)) Summary<W> summarize(W* kept) {
    read();
    const W *a = inputs[0], *b = inputs[1];
    if constexpr (kForward) {
      auto x = [=](i64 i, auto like) { return load_like(like, a + i); };
      W max = fold(n, -kLargest<W>, x, [](auto p, auto q) { return quick_max(p, q); });
      inputs[0] = kept;
      return {max, exponentiate(kept, a, n, max, row.at(kX, begin) + n)};
    } else {
      auto product = [=](i64 i, auto like) {
        return load_like(like, a + i) * load_like(like, b + i);
      };
      return {0, fold(n, W(0), product, [](auto p, auto q) { return p + q; })};
    }
  }

  // `factor` is the forward pass's scale, or the gradient's sum(dy y).
  __attribute__((noinline)) void finish(W factor) {
    const W *a = inputs[0], *b = inputs[1];
    write_run(row.at(kOut, begin), row.steps[0], n, buffers[0],
              [=](i64 i) { return kForward ? a[i] * factor : b[i] * (a[i] - factor); });
  }
};

template <class Rows>
void softmax_simd(Rows rows, Summary<Wide<typename Rows::Stored>>* parts) {
  using T = typename Rows::Stored;
  using W = Wide<T>;
  constexpr bool kForward = Rows::kInputs == 1;
  i64 pieces = ceil_div(rows.length, kPiece);

  // Where the output can hold the exponentials, they wait there.
  bool kept = kForward && is_direct<T>(rows.steps[0]);

  if (pieces == 1) {
    parallel_for(rows.space.count, 2 * rows.length, [&](i64 begin, i64 end) {
      Piece<Rows> piece;
      for (i64 position = begin; position < end; ++position) {
        piece.open(rows, position, 0);
        W* in_output = reinterpret_cast<W*>(piece.row.data[0]);
        double sum = piece.summarize(kept ? in_output : piece.buffers[1]).sum;
        piece.finish(kForward ? 1 / sum : sum);
      }
    });
    return;
  }

  auto summarize = [&](Piece<Rows>& piece, i64 position, i64 index) {
    piece.open(rows, position, index);
    W* in_output = reinterpret_cast<W*>(piece.row.at(kOut, piece.begin));
    parts[position * pieces + index] = piece.summarize(kept ? in_output : piece.buffers[1]);
  };
  auto merge = [&](i64 position) {
    Summary<W>*part = parts + position * pieces, whole = {-kLargest<W>, 0};
    for (i64 i = 0; i < pieces; ++i) whole.max = quick_max(whole.max, part[i].max);
    for (i64 i = 0; i < pieces; ++i) whole.sum += part[i].sum * exp(part[i].max - whole.max);
    for (i64 i = 0; i < pieces; ++i)
      part[i].sum = kForward ? exp(part[i].max - whole.max) / whole.sum : whole.sum;
  };
  auto finish = [&](Piece<Rows>& piece, i64 position, i64 index) {
    piece.open(rows, position, index);
    if (kept) {
      piece.inputs[0] = reinterpret_cast<W*>(piece.row.at(kOut, piece.begin));
    } else if (kForward) {
      piece.summarize(piece.buffers[1]);
    } else {
      piece.read();
    }
    piece.finish(parts[position * pieces + index].sum);
  };

  if (rows.space.count >= 4 * max_threads) {  // a row for each thread, so that it stays cached
    parallel_for(rows.space.count, rows.length, [&](i64 begin, i64 end) {
      Piece<Rows> piece;
      for (i64 position = begin; position < end; ++position) {
        for (i64 index = 0; index < pieces; ++index) summarize(piece, position, index);
        merge(position);
        for (i64 index = pieces; index-- > 0;) finish(piece, position, index);
      }
    });
    return;
  }
  auto for_every_piece = [&](auto step) {
    parallel_for(rows.space.count * pieces, kPiece, [&](i64 begin, i64 end) {
      Piece<Rows> piece;
      for (i64 i = begin; i < end; ++i) step(piece, i / pieces, i % pieces);
    });
  };
  for_every_piece(summarize);
  for (i64 position = 0; position < rows.space.count; ++position) merge(position);
  for_every_piece(finish);
}

}  // namespace ok
