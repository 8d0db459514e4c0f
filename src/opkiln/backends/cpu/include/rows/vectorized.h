// A row in dense pieces that stay in the cache, over which the compiler vectorizes the rule.
#pragma once
#include "rows/loop.h"

namespace ok {

constexpr int kPiece = 4096;

template <class W> OK_INLINE W& nth(W& number, int) { return number; }
template <class W, int N> OK_INLINE W& nth(Array<W, N>& numbers, int i) { return numbers[i]; }

// The kind of Part that is one piece. at(f, i) calls f on its element i.
template <class W, class At>
struct Piece {
  At at;
  int count;

  template <class F>
  OK_INLINE auto sum(F f) const {
    return reduce(f, W(0), [](auto a, auto b) { return a + b; });
  }

  template <class F>
  OK_INLINE W max(F f) const {
    return reduce(f, -kLargest<W>, [](auto a, auto b) { return quick_max(a, b); });
  }

  // A compiler may not reorder a floating-point sum. So each of f's numbers is combined in lanes
  // that are spelled out, and that fill four registers to hide an addition's latency.
  template <class F, class Combine>
  OK_INLINE auto reduce(F f, W identity, Combine combine) const {
    decltype(at(f, 0)) totals;
    constexpr int kNumbers = sizeof(totals) / sizeof(W), kLanes = kSimdBytes / sizeof(W);
    Simd<W> chains[kNumbers][4];
    for (auto& of_number : chains) {
      for (Simd<W>& chain : of_number) chain = Simd<W>{} + identity;
    }
    auto take = [&](i64 first, int chain) __attribute__((always_inline)) {
      OK_SIMD _Pragma("GCC unroll 1") for (i64 lane = 0; lane < kLanes; ++lane) {
        auto numbers = at(f, first + lane);
        for (int n = 0; n < kNumbers; ++n) {
          W& total = reinterpret_cast<W*>(&chains[n][chain])[lane];
          total = combine(total, nth(numbers, n));
        }
      }
    };
    i64 i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes)
      take(i, 0), take(i + kLanes, 1), take(i + 2 * kLanes, 2), take(i + 3 * kLanes, 3);
    for (; i + kLanes <= count; i += kLanes) take(i, 0);

    for (int n = 0; n < kNumbers; ++n) {
      auto [a, b, c, d] = chains[n];
      nth(totals, n) = fold_lanes<W, kLanes>(combine(combine(a, b), combine(c, d)), combine);
    }
    _Pragma("GCC unroll 1") for (; i < count; ++i) {
      auto numbers = at(f, i);
      for (int n = 0; n < kNumbers; ++n) nth(totals, n) = combine(nth(totals, n), nth(numbers, n));
    }
    return totals;
  }
};

// Presents a piece of one tensor as a run of wide values: its own memory if it can, else a copy.
template <class Tensor>
struct Staged {
  using W = Wide<typename Tensor::Stored>;
  struct Absent {
    OK_INLINE W operator[](i64) const { return Tensor::kDefault; }
  };
  alignas(64) W buffer[kPiece];
  const void* copied = nullptr;  // So a weight, or a row of one piece, is converted only once.
  int copied_count = 0;

  template <class Row>
  OK_INLINE auto read(const Row& row, i64 begin, int n, bool is_skipped) {
    if constexpr (Tensor::kIsAbsent) {
      return Absent{};
    } else {
      static const typename Tensor::Stored kZero = {};
      auto* from = is_skipped ? &kZero : row.at(Tensor{}, begin);
      i64 step = is_skipped ? 0 : row.steps[Tensor{}];
      if (is_direct<typename Tensor::Stored>(step)) return reinterpret_cast<const W*>(from);
      if (from != copied || n > copied_count) gather(buffer, from, step, copied_count = n);
      copied = from;
      return static_cast<const W*>(buffer);
    }
  }

  template <class Row>
  OK_INLINE W* open(const Row& row, i64 begin) {
    bool direct = is_direct<typename Tensor::Stored>(row.steps[Tensor{}]);
    return direct ? reinterpret_cast<W*>(row.at(Tensor{}, begin)) : buffer;
  }

  template <class Row>
  OK_INLINE void close(const Row& row, i64 begin, int n) {
    if (open(row, begin) == buffer)
      scatter(row.at(Tensor{}, begin), row.steps[Tensor{}], buffer, n);
  }
};

template <class Rule, class Rows, class Outputs, class Inputs> struct Vectorized;

template <class Rule, class Rows, class... Out, class... In>
struct Vectorized<Rule, Rows, TensorList<Out...>, TensorList<In...>> : Staged<Out>...,
                                                                       Staged<In>... {
  using W = Wide<typename Rows::Stored>;

  __attribute__((flatten)) void operator()(const Rule& rule, const RowValues<Rows>& row, W* sums) {
    typename Rule::Summary summary;
    bool is_skipped = rule.skips(row);
    if constexpr (kSummarizes<Rule>) {
      summary = Rule::empty();
      for (i64 begin = 0; begin < row.length && !is_skipped; begin += kPiece) {
        int n = smaller<i64>(kPiece, row.length - begin);
        auto part = rule.summarize(piece(begin, n, Staged<In>::read(row, begin, n, false)...), row);
        summary = begin ? merge_two<Rule>(summary, part) : part;
      }
    }
    rule.conclude(summary, row);

    if constexpr (sizeof...(Out) > 0) {
      auto f = rule.map(summary, row);
      for (i64 begin = 0; begin < row.length; begin += kPiece) {
        int n = smaller<i64>(kPiece, row.length - begin);
        map(f, begin, n, sums + begin, row.length, Staged<Out>::open(row, begin)...,
            Staged<In>::read(row, begin, n, is_skipped)...);
        (Staged<Out>::close(row, begin, n), ...);
      }
    }
  }

  template <class... Runs>
  static OK_INLINE auto piece(i64 begin, int n, Runs... runs) {
    auto at = [=](auto f, i64 i) { return call_at(0, f, Column<i64>{begin, int(i)}, runs[i]...); };
    return Piece<W, decltype(at)>{at, n};
  }

  template <class F, class... Runs>
  static OK_INLINE void map(F f, i64 begin, int n, W* sums, i64 length, Runs... runs) {
    OK_SIMD for (int i = 0; i < n; ++i)
        map_element<Rule, W>(f, {begin, i}, sums + i, length, runs[i]...);
  }
};

}  // namespace ok
