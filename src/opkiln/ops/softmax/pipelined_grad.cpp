// softmax's gradient along dense rows: dx = y (dy - sum(dy y)).
//
// The sum only reads memory, and the second pass only writes it. One after the other, each would
// leave half of the memory system idle. So one loop finishes a row while it sums the next.
#include "parallel.h"
#include "places.h"
#include "simd.h"

namespace ok {

template <class Rows, class T = typename Rows::Stored>
void softmax_grad_pipelined(Rows rows) {
  using V = Simd<T>;
  constexpr int kLanes = kSimdBytes / sizeof(T), kStep = 2 * kLanes, kCarryEvery = 64 * kStep;
  const i64 n = rows.length, whole = n / kStep * kStep;

  // Writes dx for `row` if it `finishes`, and returns the sum for `next`.
  auto pass = [=](bool finishes, const typename Rows::Row& row, T dot,
                  const typename Rows::Row& next) __attribute__((always_inline)) {
    T* dx = row.start(kOut);
    const T *dy = row.start(kX), *y = row.start(kY);
    const T *next_dy = next.start(kX), *next_y = next.start(kY);
    auto step = [=](i64 i, auto like) __attribute__((always_inline)) {
      auto term = load_like(like, next_dy + i) * load_like(like, next_y + i);
      if (finishes) store_simd(dx + i, load_like(like, y + i) * (load_like(like, dy + i) - dot));
      return term;
    };
    // Short sums are added to a long one, so that the error does not grow with the length.
    V sums = {};
    for (i64 begin = 0; begin < whole; begin += kCarryEvery) {
      V a = {}, b = {};
      for (i64 i = begin; i < smaller(whole, begin + kCarryEvery); i += kStep) {
        a += step(i, V{});
        b += step(i + kLanes, V{});
      }
      sums += a + b;
    }
    T rest = 0;
    for_lanes<T>(n - whole, [&](i64 i, auto like) {
      if constexpr (kSame<decltype(like), T>) {
        rest += step(whole + i, like);
      } else {
        sums += step(whole + i, like);
      }
    });
    return rest + fold_lanes<T, kLanes>(sums, [](auto p, auto q) { return p + q; });
  };

  parallel_for(rows.space.count, 2 * n, [&](i64 begin, i64 end) {
    if (begin == end) return;
    auto row = rows[begin];
    T dot = pass(false, row, 0, row);
    for (i64 position = begin; position < end; ++position) {
      auto next = rows[smaller(position + 1, end - 1)];  // The last row's sum is thrown away.
      dot = pass(true, row, dot, next);
      row = next;
    }
  });
}

}  // namespace ok
