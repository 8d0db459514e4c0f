// Max pooling with SIMD along each row of a window, for windows that are too large to unroll.
#include "parallel.h"
#include "pool.h"
#include "simd.h"

namespace ok {

// The maxima of a window's rows say which row holds the winner, so only that one is searched.
template <class P>
void pool_wide(P p) {
  using W = Wide<typename P::Stored>;
  constexpr i64 kRun = 1024;
  const auto& window = p.window;
  i64 cells = smaller<i64>(window.height, p.height) * smaller<i64>(window.width, p.width);

  parallel_for(p.images * p.channels * p.pooled_height, p.pooled_width * cells,
               [&](i64 begin, i64 end) {
    alignas(64) W buffer[kRun];
    i64 step = window.dilation_across * p.in_cells.column;
    for (i64 line = begin; line < end; ++line) {
      i64 oh = line % p.pooled_height, plane = line / p.pooled_height;
      i64 image = plane / p.channels, c = plane % p.channels;
      auto down = p.real_rows(oh);
      for (i64 ow = 0; ow < p.pooled_width; ++ow) {
        auto across = p.real_columns(ow);
        auto h = [&](i64 i) { return p.top(oh) + i * window.dilation_down; };
        auto w = [&](i64 j) { return p.left(ow) + j * window.dilation_across; };
        auto cell = [&](i64 i, i64 j) { return p.cells + p.in_cells.at(image, c, h(i), w(j)); };

        W best = -infinity<W>();
        i64 row = -1, winner = -1;
        for (i64 i = down.begin; i < down.end; ++i) {
          for (i64 j = across.begin; j < across.end; j += kRun) {
            i64 n = smaller(kRun, across.end - j);
            const W* x = read_run(cell(i, j), step, n, buffer);
            W max = fold(n, -infinity<W>(), [=](i64 k, auto like) {
              return load_like(like, x + k);
            }, [](auto a, auto b) { return max_or_nan(b, a); });
            if (row < 0 || beats(max, best)) best = max, row = i;
          }
        }
        for (i64 j = across.begin; P::kHasWinners && row >= 0 && j < across.end; ++j) {
          W value = widen(*cell(row, j));
          if (winner < 0 || beats(value, best)) {
            best = value;
            winner = p.told(h(row), w(j), row, j);
          }
        }
        p.pooled[p.in_pooled.at(image, c, oh, ow)] = narrow<typename P::Stored>(best);
        if constexpr (P::kHasWinners)
          p.winners[p.in_winners.at(image, c, oh, ow)] = typename P::Winner(winner);
      }
    }
  });
}

}  // namespace ok
