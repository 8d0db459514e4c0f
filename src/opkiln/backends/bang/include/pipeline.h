// The one loop behind every pointwise operator. A functor computes on a tile of floats in NRAM.
//
// A core's IO and Compute pipes run side by side. So while tile i is computed, tile i + 1 is on its
// way in and tile i - 1 on its way out, each in a buffer of its own, and one __sync() ends the
// step.
#pragma once
#include "tiling.h"

namespace ok {

// What a functor gets beside its operands. It may spoil its inputs too.
struct Work {
  int n, rows, columns;  // n = rows * columns
  int size;              // of an element of the last input, in bytes
  float *a, *b, *c;      // spare tiles
};

template <class Functor, int kCount>
struct Loop : Tensors<kCount> {
  Functor functor;
};

template <int kCount, class Functor>
__mlu_func__ void apply(const Functor& f, const Work& w, float* const* v) {
  if constexpr (kCount == 2) f(w, v[0], v[1]);
  if constexpr (kCount == 3) f(w, v[0], v[1], v[2]);
  if constexpr (kCount == 4) f(w, v[0], v[1], v[2], v[3]);
  if constexpr (kCount == 5) f(w, v[0], v[1], v[2], v[3], v[4]);
}

template <int kTile, int kOutputs, int kCount, class Functor>
__mlu_global__ void pipelined(Loop<Functor, kCount> loop) {
  __nram__ float buffers[kCount][2][kTile], arranged[kCount][kTile], a[kTile], b[kTile], c[kTile];
  if (__is_mpu()) return;
  const i64 own = ceil_div<i64>(loop.tiling.count() - taskId, taskDim);
  for (i64 i = -1; i <= own; ++i) {
    const int now = i & 1, other = 1 - now;
    for (int k = 0; k < kCount; ++k) {
      const i64 tile = k < kOutputs ? i - 1 : i + 1;
      if (tile < 0 || tile >= own) continue;
      const Patch patch = loop.patch(k, loop.tiling.at(taskId + tile * taskDim));
      k < kOutputs ? start_store(patch, buffers[k][other]) : start_load(buffers[k][other], patch);
    }
    if (i >= 0 && i < own) {
      const Place place = loop.tiling.at(taskId + i * taskDim);
      float* values[kCount];
      for (int k = 0; k < kCount; ++k) {
        const Patch patch = loop.patch(k, place);
        values[k] = k >= kOutputs          ? unpack(patch, buffers[k][now], arranged[k])
                    : Runs(patch).is_dense ? buffers[k][now]
                                           : arranged[k];
      }
      const int size = loop.tensors[kCount - 1].element.size;
      const Work work{place.rows * place.columns, place.rows, place.columns, size, a, b, c};
      apply<kCount>(loop.functor, work, values);
      for (int k = 0; k < kOutputs; ++k) pack(loop.patch(k, place), values[k], buffers[k][now]);
    }
    __sync();
  }
}

struct Identity {
  __mlu_func__ void operator()(Work w, float* y, float* x) const {
    __bang_move(y, x, w.n * w.size);
  }
};

}  // namespace ok
