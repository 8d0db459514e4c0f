// Max pooling with the window fixed at compile time and no dilation, for either layout.
//
// Forward, a thread has a column of kRows outputs. A maximum is separable, so each input row is
// reduced once and then serves every window that covers it. Coordinates outside the image are
// clamped instead of checked: that repeats a real cell of the same window, which changes neither
// the maximum nor its place. With channels last, each access is a vector of kChannels.
#include "indexing.h"
#include "pool.h"
#include "vector.cuh"

namespace ok {

// Which patch a thread has. `sizes` count channel vectors, patches across and patches down.
template <bool kChannelsLast, class Index>
struct Patch {
  Index image, channel, down, across;

  OK_INLINE Patch(const Array<Divisor<Index>, 3>& sizes)
      : image(Index(blockIdx.x) * blockDim.x + threadIdx.x) {
    auto next = [&](int dim) {
      Index rest = sizes[dim].divide(image), at = image - rest * sizes[dim].value;
      image = rest;
      return at;
    };
    if (kChannelsLast) channel = next(0);
    across = next(1);
    down = next(2);
    if (!kChannelsLast) channel = next(0);
  }
};

template <int kThreads, bool kChannelsLast, int kChannels, int kRows, class P>
__global__ void __launch_bounds__(kThreads)
    pool_tuned(P p, Array<Divisor<typename P::Index>, 3> sizes) {
  using Index = typename P::Index;
  using Window = typename P::Window;
  using Run = Vector<typename P::Stored, kChannels>;
  Patch<kChannelsLast, Index> patch(sizes);
  if (patch.image >= p.images) return;
  Index n = patch.image, c = patch.channel * kChannels, ow = patch.across,
        first = patch.down * kRows;

  // A place is row * pitch + column. With the window's pitch, less its corner's place, it is a tap.
  Index pitch = P::kTaps ? Window::width : p.width;
  struct Best {
    typename Run::Values values;
    Array<Index, kChannels> places;
    OK_INLINE void challenge(const Best& other) {
#pragma unroll
      for (int v = 0; v < kChannels; ++v) {
        if (!P::kHasWinners) {
          values[v] = max_or_nan(other.values[v], values[v]);
        } else if (beats(other.values[v], values[v])) {
          values[v] = other.values[v];
          places[v] = other.places[v];
        }
      }
    }
  };

  constexpr int kSpan = (kRows - 1) * Window::stride_down + Window::height;
  Best of_row[kSpan];
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    Index h = smaller(larger<Index>(p.top(first) + i, 0), p.height - 1);
#pragma unroll
    for (int j = 0; j < Window::width; ++j) {
      Index w = smaller(larger<Index>(p.left(ow) + j, 0), p.width - 1);
      Best cell = {Run::load(p.cells + p.in_cells.at(n, c, h, w)).unpack()};
#pragma unroll
      for (Index& place : cell.places.at) place = h * pitch + w;
      if (j == 0)
        of_row[i] = cell;
      else
        of_row[i].challenge(cell);
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Best best = of_row[r * Window::stride_down];
#pragma unroll
    for (int i = 1; i < Window::height; ++i) best.challenge(of_row[r * Window::stride_down + i]);
    Index oh = first + r;
    auto results = Run::pack(best.values);
    if (oh < p.pooled_height) results.store(p.pooled + p.in_pooled.at(n, c, oh, ow));
    if constexpr (P::kHasWinners) {
      Array<typename P::Winner, kChannels> winners;
#pragma unroll
      for (int v = 0; v < kChannels; ++v)
        winners[v] = best.places[v] - (P::kTaps ? p.top(oh) * pitch + p.left(ow) : 0);
      auto packed = Vector<typename P::Winner, kChannels>::pack(winners);
      if (oh < p.pooled_height) packed.store(p.winners + p.in_winners.at(n, c, oh, ow));
    }
  }
}

// Backward, a thread has a patch of kRows x kColumns cells, and reads each window over it once.
// Where the patch is a whole number of strides, which taps fall on which cell is known at compile
// time. Stores are vectors: of channels, or else of the patch's columns.
template <int kThreads, bool kChannelsLast, int kChannels, int kRows, int kColumns, class P>
__global__ void __launch_bounds__(kThreads)
    pool_grad_tuned(P p, Array<Divisor<typename P::Index>, 3> sizes) {
  using Index = typename P::Index;
  using Window = typename P::Window;
  using T = typename P::Stored;
  constexpr int SH = Window::stride_down, SW = Window::stride_across;
  Patch<kChannelsLast, Index> patch(sizes);
  if (patch.image >= p.images) return;
  Index n = patch.image, c = patch.channel * kChannels, h0 = patch.down * kRows,
        w0 = patch.across * kColumns;

  // The last window that starts at or before the patch's corner, and how far before.
  Index oh0 = (h0 + Window::pad_top) / SH, ow0 = (w0 + Window::pad_left) / SW;
  int below = kRows % SH == 0 ? Window::pad_top % SH : h0 - p.top(oh0);
  int beside = kColumns % SW == 0 ? Window::pad_left % SW : w0 - p.left(ow0);

  Array<Wide<T>, kColumns * kChannels> sums[kRows] = {};
#pragma unroll
  for (int a = -((Window::height - 1) / SH); a <= (SH + kRows - 2) / SH; ++a) {
#pragma unroll
    for (int b = -((Window::width - 1) / SW); b <= (SW + kColumns - 2) / SW; ++b) {
      Index oh = smaller(larger<Index>(oh0 + a, 0), p.pooled_height - 1);
      Index ow = smaller(larger<Index>(ow0 + b, 0), p.pooled_width - 1);
      bool exists = oh == oh0 + a && ow == ow0 + b;
      auto grads = Vector<T, kChannels>::load(p.pooled + p.in_pooled.at(n, c, oh, ow)).unpack();
      auto winners =
          Vector<typename P::Winner, kChannels>::load(p.winners + p.in_winners.at(n, c, oh, ow))
              .unpack();
#pragma unroll
      for (int v = 0; v < kChannels; ++v) {
        Index winner = exists ? Index(winners[v]) : -1;
#pragma unroll
        for (int cell = 0; cell < kRows * kColumns; ++cell) {
          int r = cell / kColumns, s = cell % kColumns, i = below + r - a * SH,
              j = beside + s - b * SW;
          bool covered = i >= 0 && i < Window::height && j >= 0 && j < Window::width;
          if (covered && winner == p.told(h0 + r, w0 + s, i, j))
            sums[r][s * kChannels + v] += grads[v];
        }
      }
    }
  }

  constexpr int kWidth = kChannelsLast ? kChannels : kColumns;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    auto vectors = bit_cast<Array<Array<Wide<T>, kWidth>, kColumns * kChannels / kWidth>>(sums[r]);
#pragma unroll
    for (int s = 0; s < kColumns * kChannels / kWidth; ++s) {
      auto results = Vector<T, kWidth>::pack(vectors[s]);
      if (h0 + r < p.height && w0 + s < p.width)
        results.store(p.cells + p.in_cells.at(n, c, h0 + r, w0 + s));
    }
  }
}

}  // namespace ok
