// What a mask does to each tile of S. Heads usually share a mask, so one pass over it spares them
// all the tiles that it hides, and spares them reading it where it changes nothing.
#pragma once
#include "elementary.h"
#include "indexing.h"
#include "matrix.h"
#include "ptx/dependent_launch.cuh"

namespace ok {

// These are the bits of a tile's summary.
constexpr u32 kShowsSome = 1, kChangesSome = 2, kMixed = kShowsSome | kChangesSome;

template <class M>
OK_INLINE u32 summary_of(M value) {
  if constexpr (kSame<M, bool>) {
    return value ? kShowsSome : kChangesSome;
  } else {
    float bias = widen(value);
    return (bias != -infinity<float>()) * kShowsSome | (bias != 0) * kChangesSome;
  }
}

// A block takes a tile of `height` x blockDim.x, in a grid of (tiles across, tiles down, masks).
// `masks` gives each distinct mask's offset, and that of its summaries.
template <class M, class Masks>
__global__ void attention_summarize_mask(Matrix<u8> summaries, Matrix<const M> mask, Masks masks,
                                         int rows, int columns, int height, u32 across, u32 down) {
  constexpr int kAtOnce = 16;
  u32 x = blockIdx.x % across, y = blockIdx.x / across % down;
  auto offsets = masks.offsets(blockIdx.x / across / down);
  int column = smaller<int>(x * blockDim.x + threadIdx.x, columns - 1), top = y * height;
  int last = smaller(height, rows - top) - 1;
  const M* corner = &mask(top, column) + offsets[0];
  auto of_block = [](u32 own) {
    return (__syncthreads_or(own & kShowsSome) ? kShowsSome : 0) |
           (__syncthreads_or(own & kChangesSome) ? kChangesSome : 0);
  };
  launch_dependents();
  wait_for_previous_grid();

  // One row is enough to recognise a bias.
  u32 own = summary_of(*corner);
  if (kSame<M, bool> || of_block(own) != kMixed) {
    for (int first = threadIdx.y; first <= last; first += kAtOnce * blockDim.y) {
      M values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = corner[smaller<int>(first + i * blockDim.y, last) * mask.row_step];
#pragma unroll
      for (M value : values) own |= summary_of(value);
    }
  }
  own = of_block(own);
  if (threadIdx.x + threadIdx.y == 0) (&summaries(y, x))[offsets[1]] = own;
}

}  // namespace ok
