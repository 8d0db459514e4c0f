// A max pool's tensors and window, and the definition of one output and of one cell's gradient.
// window.py builds the struct.
#pragma once
#include "elementary.h"

namespace ok {

struct AnyWindow {
  i32 height, width, stride_down, stride_across, pad_top, pad_left, dilation_down, dilation_across;
};

template <int KH, int KW, int SH, int SW, int PH, int PW, int DH, int DW>
struct FixedWindow {
  static constexpr i32 height = KH, width = KW, stride_down = SH, stride_across = SW;
  static constexpr i32 pad_top = PH, pad_left = PW, dilation_down = DH, dilation_across = DW;
};

// Where a maximum was is told as an index into the plane (i64), as a tap of the window (u8), or not
// at all. Either kind is -1 for a window with no real cell.
struct NoWinner {
  u8 unused;
};

// PyTorch's rule, in row-major order: the first of equals wins, and so does the last NaN.
template <class W>
OK_INLINE auto beats(W challenger, W best) {
  return (challenger > best) | (challenger != challenger);
}

template <class T, class WinnerType, class IndexType, class WindowType>
struct Pool {
  using Stored = T;
  using Winner = WinnerType;
  using Index = IndexType;
  using Window = WindowType;
  static constexpr bool kHasWinners = !kSame<Winner, NoWinner>, kTaps = kSame<Winner, u8>;

  struct Strides {
    Index image, channel, row, column;
    OK_INLINE Index at(Index n, Index c, Index h, Index w) const {
      return n * image + c * channel + h * row + w * column;
    }
  };

  T *cells, *pooled;  // x and y, or their gradients
  Winner* winners;
  Index images, channels, height, width, pooled_height, pooled_width;
  Strides in_cells, in_pooled, in_winners;
  Window window;

  OK_INLINE Index top(Index oh) const { return oh * window.stride_down - window.pad_top; }
  OK_INLINE Index left(Index ow) const { return ow * window.stride_across - window.pad_left; }

  // The rows or the columns of a window that are not padding.
  struct Span {
    Index begin, end;
  };
  static OK_INLINE Span real(Index first, Index count, Index dilation, Index limit) {
    return {ceil_div(larger<Index>(-first, 0), dilation),
            smaller(count, ceil_div(larger<Index>(limit - first, 0), dilation))};
  }
  OK_INLINE Span real_rows(Index oh) const {
    return real(top(oh), window.height, window.dilation_down, height);
  }
  OK_INLINE Span real_columns(Index ow) const {
    return real(left(ow), window.width, window.dilation_across, width);
  }

  // How the cell (h, w), which is the tap (i, j) of some window, is told.
  OK_INLINE Index told(Index h, Index w, Index i, Index j) const {
    return kTaps ? i * window.width + j : h * width + w;
  }

  // The index in the plane of one of a window's taps.
  OK_INLINE Index index_of(Index oh, Index ow, u32 tap) const {
    Index h = top(oh) + Index(tap / window.width) * window.dilation_down;
    return h * width + left(ow) + Index(tap % window.width) * window.dilation_across;
  }

  OK_INLINE void pool_one(Index n, Index c, Index oh, Index ow) const {
    Wide<T> best = -infinity<Wide<T>>();
    Index winner = -1;
    for (int i = 0; i < window.height; ++i) {
      Index h = top(oh) + Index(i) * window.dilation_down;
      for (int j = 0; j < window.width && h >= 0 && h < height; ++j) {
        Index w = left(ow) + Index(j) * window.dilation_across;
        if (w < 0 || w >= width) continue;
        Wide<T> value = widen(cells[in_cells.at(n, c, h, w)]);
        if (winner < 0 || beats(value, best)) best = value, winner = told(h, w, i, j);
      }
    }
    pooled[in_pooled.at(n, c, oh, ow)] = narrow<T>(best);
    if constexpr (kHasWinners) winners[in_winners.at(n, c, oh, ow)] = Winner(winner);
  }

  // Calls visit(oh, ow, told) for each window that holds the cell (h, w).
  template <class Visit>
  OK_INLINE void for_windows_over(Index h, Index w, Visit visit) const {
    Index last_row = smaller<Index>((h + window.pad_top) / window.stride_down, pooled_height - 1);
    Index last_column =
        smaller<Index>((w + window.pad_left) / window.stride_across, pooled_width - 1);
    for (Index oh = last_row; oh >= 0; --oh) {
      Index i = (h - top(oh)) / window.dilation_down;
      if (i >= window.height) break;
      for (Index ow = last_column; ow >= 0 && top(oh) + i * window.dilation_down == h; --ow) {
        Index j = (w - left(ow)) / window.dilation_across;
        if (j >= window.width) break;
        if (left(ow) + j * window.dilation_across == w) visit(oh, ow, told(h, w, i, j));
      }
    }
  }

  // A cell gathers from the windows that it won. No two threads write to one place, so this needs
  // no atomics and no zeroed output, and it gives the same bits on every run.
  OK_INLINE void gather_one(Index n, Index c, Index h, Index w) const {
    Wide<T> sum = 0;
    for_windows_over(h, w, [&](Index oh, Index ow, Index own) {
      if (winners[in_winners.at(n, c, oh, ow)] == own)
        sum += widen(pooled[in_pooled.at(n, c, oh, ow)]);
    });
    cells[in_cells.at(n, c, h, w)] = narrow<T>(sum);
  }

  // Element `position` of the output, counted with the channels fastest or the columns fastest.
  template <bool kBackward>
  OK_INLINE void one(Index position, bool channels_last) const {
    auto next = [&](Index size) {
      Index at = position % size;
      position /= size;
      return at;
    };
    Index c = channels_last ? next(channels) : 0;
    Index w = next(kBackward ? width : pooled_width), h = next(kBackward ? height : pooled_height);
    if (!channels_last) c = next(channels);
    if constexpr (kBackward) {
      gather_one(position, c, h, w);
    } else {
      pool_one(position, c, h, w);
    }
  }
};

}  // namespace ok
