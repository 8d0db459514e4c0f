// Max pooling on the CPU, with SIMD across outputs.
#include "simd.h"
#include "parallel.h"
#include "pool.h"

namespace ok {

// Outputs side by side, each with its best value so far and the tap that it came from.
template <class P, int N>
struct Contest {
  using W = Wide<typename P::Stored>;
  using Tap = If<sizeof(W) == 4, i32, i64>;  // as wide as a value, so that both fill the same lanes
  alignas(64) W best[N];
  alignas(64) Tap taps[N];

  static OK_INLINE void challenge(W& best, Tap& winner, W value, Tap tap) {
    if constexpr (P::kHasWinners) {
      bool wins = beats(value, best);
      winner = wins ? tap : winner;
      best = wins ? value : best;
    } else {
      best = max_or_nan(value, best);
    }
  }

  // The tap of a window's first real cell, which stands if every cell is -inf.
  static OK_INLINE Tap first_tap(const P& p, i64 oh, i64 ow) {
    auto down = p.real_rows(oh), across = p.real_columns(ow);
    bool real = down.begin < down.end && across.begin < across.end;
    return real ? down.begin * p.window.width + across.begin : -1;
  }

  static OK_INLINE typename P::Winner told(const P& p, i64 oh, i64 ow, i32 tap) {
    return P::kTaps || tap < 0 ? tap : p.index_of(oh, ow, tap);
  }
};

// SIMD along a row of outputs, with the window fixed at compile time. Input rows are put between
// margins of -inf, so no check remains.
template <int kRun, class P>
void pool_rows(P pool) {
  using Window = typename P::Window;
  constexpr int kLanes = 8, SW = Window::stride_across, DW = Window::dilation_across;
  constexpr int kReach = (Window::width - 1) * DW + 1,
                kLine = ceil_div(kRun * SW + kReach + kLanes, 16) * 16;
  // Without winners the order does not matter, so a window's rows first merge into one line.
  constexpr int kLines = P::kHasWinners ? Window::height : 1;
  using Outputs = Contest<P, kRun>;
  using W = typename Outputs::W;

  parallel_for(pool.images * pool.channels * pool.pooled_height, pool.width * Window::height,
               [&](i64 begin, i64 end) {
    const P p = pool;  // a copy that no store can alias, so its fields stay in registers
    Outputs outputs;
    alignas(64) W lines[kLines][kLine], buffers[Window::height][kLine], nothing[kLine];
    for (i64 first = 0; first < p.pooled_width; first += kRun) {
      i64 n = smaller<i64>(kRun, p.pooled_width - first), lanes = ceil_div<i64>(n, kLanes) * kLanes;
      i64 from = larger<i64>(p.left(first), 0), margin = from - p.left(first);
      i64 length = smaller<i64>(p.left(first + n - 1) + kReach, p.width) - from;
      for (int w = 0; w < kLine; ++w) {
        nothing[w] = -infinity<W>();
        for (auto& line : lines) line[w] = nothing[w];
      }

      i64 plane = begin / p.pooled_height, image = plane / p.channels, c = plane % p.channels;
      for (i64 row = begin, oh = begin % p.pooled_height; row < end; ++row) {
        const W* rows[Window::height];
        for (int i = 0; i < Window::height; ++i) {
          i64 h = p.top(oh) + i * Window::dilation_down;
          auto* source = p.cells + p.in_cells.at(image, c, h, from);
          rows[i] = h >= 0 && h < p.height ? read_run(source, p.in_cells.column, length, buffers[i])
                                           : nothing;
        }
        for_lanes<W>(length, [&](i64 w, auto like) {
          auto merged = load_like(like, rows[0] + w);
#pragma GCC unroll 64
          for (int i = 0; i < Window::height; ++i) {
            auto value = load_like(like, rows[i] + w);
            if (P::kHasWinners) store_simd(lines[i % kLines] + margin + w, value);
            if (i > 0) merged = max_or_nan(value, merged);
          }
          if (!P::kHasWinners) store_simd(lines[0] + margin + w, merged);
        });

        if constexpr (P::kHasWinners) {
          // Only windows that start in the left padding differ from the last one.
          auto usual = Outputs::first_tap(p, oh, first + n - 1);
          for (i64 k = 0; k < lanes; ++k) outputs.taps[k] = usual;
          for (i64 k = 0; k < n && p.left(first + k) < 0; ++k)
            outputs.taps[k] = Outputs::first_tap(p, oh, first + k);
        }
        OK_SIMD for (i64 k = 0; k < lanes; ++k) {
          W best = P::kHasWinners ? -infinity<W>() : lines[0][k * SW];
          typename Outputs::Tap winner = P::kHasWinners ? outputs.taps[k] : 0;
#pragma GCC unroll 256
          for (int tap = !P::kHasWinners; tap < kLines * Window::width; ++tap) {
            Outputs::challenge(best, winner,
                               lines[tap / Window::width][k * SW + tap % Window::width * DW], tap);
          }
          outputs.best[k] = best;
          if (P::kHasWinners) outputs.taps[k] = winner;
        }

        scatter(p.pooled + p.in_pooled.at(image, c, oh, first), p.in_pooled.column, outputs.best,
                n);
        if constexpr (P::kHasWinners) {
          auto* winners = p.winners + p.in_winners.at(image, c, oh, first);
          for (i64 k = 0; k < n; ++k)
            winners[k * p.in_winners.column] = Outputs::told(p, oh, first + k, outputs.taps[k]);
        }
        if (++oh == p.pooled_height) oh = 0, image = ++plane / p.channels, c = plane % p.channels;
      }
    }
  });
}

// SIMD across the channels of one output pixel.
template <class P>
void pool_pixels(P pool) {
  constexpr int kRun = 256;
  using Outputs = Contest<P, kRun>;
  using W = typename Outputs::W;

  i64 read = pool.width * pool.channels * smaller<i64>(pool.window.height, pool.height);
  parallel_for(pool.images * pool.pooled_height, read, [&](i64 begin, i64 end) {
    const P p = pool;
    Outputs outputs;
    alignas(64) W buffer[kRun];
    for (i64 pixel = begin * p.pooled_width; pixel < end * p.pooled_width; ++pixel) {
      i64 ow = pixel % p.pooled_width, oh = pixel / p.pooled_width % p.pooled_height;
      i64 image = pixel / p.pooled_width / p.pooled_height;
      auto down = p.real_rows(oh), across = p.real_columns(ow);
      for (i64 c = 0; c < p.channels; c += kRun) {
        i64 n = smaller<i64>(kRun, p.channels - c);
        auto first_tap = Outputs::first_tap(p, oh, ow);
        for (i64 k = 0; k < n; ++k) outputs.best[k] = -infinity<W>(), outputs.taps[k] = first_tap;
        for (i64 i = down.begin; i < down.end; ++i) {
          for (i64 j = across.begin; j < across.end; ++j) {
            i64 h = p.top(oh) + i * p.window.dilation_down;
            i64 w = p.left(ow) + j * p.window.dilation_across;
            const W* x =
                read_run(p.cells + p.in_cells.at(image, c, h, w), p.in_cells.channel, n, buffer);
            OK_SIMD for (i64 k = 0; k < n; ++k)
                Outputs::challenge(outputs.best[k], outputs.taps[k], x[k], i * p.window.width + j);
          }
        }
        scatter(p.pooled + p.in_pooled.at(image, c, oh, ow), p.in_pooled.channel, outputs.best, n);
        if constexpr (P::kHasWinners) {
          auto* winners = p.winners + p.in_winners.at(image, c, oh, ow);
          for (i64 k = 0; k < n; ++k)
            winners[k * p.in_winners.channel] = Outputs::told(p, oh, ow, outputs.taps[k]);
        }
      }
    }
  });
}

}  // namespace ok
