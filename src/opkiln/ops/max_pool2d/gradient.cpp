// The gradient of max pooling on the CPU. Its output is freshly allocated, and so dense.
#include "parallel.h"
#include "pool.h"
#include "simd.h"

namespace ok {

// Where winners are in their planes. A window with no winner gets a place outside.
template <class P>
struct Places {
  i64 in_first_window[256];  // each tap's index

  explicit Places(const P& p) {
    for (int tap = 0; P::kTaps && tap < 256; ++tap) {
      in_first_window[tap] =
          tap < p.window.height * p.window.width ? p.index_of(0, 0, tap) : i64(1) << 62;
    }
  }

  OK_INLINE i64 of_winner(const P& p, i64 image, i64 c, i64 oh, i64 ow) const {
    i64 told = p.winners[p.in_winners.at(image, c, oh, ow)];
    if (!P::kTaps) return told;
    return in_first_window[told] + oh * p.window.stride_down * p.width +
           ow * p.window.stride_across;
  }
};

// One thread owns a band of a plane's rows, and adds each window's gradient to its winner there.
template <int kBand, class P>
void pool_grad_rows(P pool) {
  using W = Wide<typename P::Stored>;
  i64 rows = smaller(pool.height, kBand / pool.width), bands = ceil_div(pool.height, rows);

  parallel_for(pool.images * pool.channels * bands, rows * pool.width, [&](i64 begin, i64 end) {
    const P p = pool;  // a copy that no store can alias, so its fields stay in registers
    const i64 reach = i64(p.window.height - 1) * p.window.dilation_down + 1;
    alignas(64) W buffer[kBand];
    const Places<P> places(p);
    for (i64 item = begin; item < end; ++item) {
      i64 top = item % bands * rows, c = item / bands % p.channels,
          image = item / bands / p.channels;
      i64 height = smaller(rows, p.height - top), cells = height * p.width;
      auto* to = p.cells + p.in_cells.at(image, c, top, 0);
      W* sums =
          is_direct<typename P::Stored>(p.in_cells.column) ? reinterpret_cast<W*>(to) : buffer;
      for (i64 i = 0; i < cells; ++i) sums[i] = 0;

      i64 first = larger<i64>(0, top + p.window.pad_top - reach + p.window.stride_down) /
                  p.window.stride_down;
      for (i64 oh = first; oh < p.pooled_height && p.top(oh) < top + height; ++oh) {
        for (i64 ow = 0; ow < p.pooled_width; ++ow) {
          i64 place = places.of_winner(p, image, c, oh, ow) - top * p.width;
          if (u64(place) < u64(cells))
            sums[place] += widen(p.pooled[p.in_pooled.at(image, c, oh, ow)]);
        }
      }
      if (sums == buffer) scatter(to, p.in_cells.column, sums, cells);
    }
  });
}

// The same for channels that lie side by side: a thread owns a few channels of a whole image. It
// adds in the output itself, so that must be float or double.
template <class P>
void pool_grad_channels(P pool) {
  constexpr i64 kRun = 32;
  i64 runs = ceil_div(pool.channels, kRun);
  parallel_for(pool.images * runs, pool.height * pool.width * kRun, [&](i64 begin, i64 end) {
    const P p = pool;
    const Places<P> places(p);
    for (i64 item = begin; item < end; ++item) {
      i64 image = item / runs, c = item % runs * kRun, n = smaller(kRun, p.channels - c);
      auto* sums = p.cells + p.in_cells.at(image, c, 0, 0);
      for (i64 place = 0; place < p.height * p.width; ++place) {
        for (i64 k = 0; k < n; ++k) sums[place * p.channels + k] = 0;
      }
      for (i64 oh = 0; oh < p.pooled_height; ++oh) {
        for (i64 ow = 0; ow < p.pooled_width; ++ow) {
          for (i64 k = 0; k < n; ++k) {
            i64 place = places.of_winner(p, image, c + k, oh, ow);
            if (u64(place) < u64(p.height * p.width))
              sums[place * p.channels + k] += p.pooled[p.in_pooled.at(image, c + k, oh, ow)];
          }
        }
      }
    }
  });
}

// Each pixel gathers from its windows, with SIMD across its channels.
template <class P>
void pool_grad_pixels(P pool) {
  using W = Wide<typename P::Stored>;
  constexpr int kRun = 256;
  parallel_for(pool.images * pool.height, pool.width * pool.channels, [&](i64 begin, i64 end) {
    const P p = pool;
    alignas(64) W sums[kRun], buffer[kRun];
    for (i64 row = begin; row < end; ++row) {
      i64 image = row / p.height, h = row % p.height;
      for (i64 w = 0; w < p.width; ++w) {
        for (i64 c = 0; c < p.channels; c += kRun) {
          i64 n = smaller<i64>(kRun, p.channels - c);
          for_lanes<W>(n, [&](i64 k, auto like) { store_simd(sums + k, decltype(like){}); });
          p.for_windows_over(h, w, [&](i64 oh, i64 ow, typename P::Winner own) {
            auto* winners = p.winners + p.in_winners.at(image, c, oh, ow);
            const W* grads = read_run(p.pooled + p.in_pooled.at(image, c, oh, ow),
                                      p.in_pooled.channel, n, buffer);
            OK_SIMD for (i64 k = 0; k < n; ++k) {
              W grad = grads[k];
              sums[k] += winners[k] == own ? grad : 0;
            }
          });
          scatter(p.cells + p.in_cells.at(image, c, h, w), 1, sums, n);
        }
      }
    }
  });
}

}  // namespace ok
