// The tuned reduction, where memory runs across results, as in a sum down a matrix's columns.
//
// A vector now holds one term of each of kWidth results. kAcross threads take neighbouring
// vectors, which coalesces, and the rest of the block shares out the terms.
#include "ptx/dependent_launch.cuh"
#include "reduction.h"
#include "vector.cuh"

namespace ok {

// r.kept counts vectors, and `steps` lie between the results of one.
template <int kThreads, int kAcross, int kWidth, int kUnroll, class R>
__global__ void __launch_bounds__(kThreads, sizeof(Vector<typename R::Input, kWidth>) <= 2 ? 8 : 4)
    reduce_columns(R r, typename R::Offsets steps) {
  using Index = typename R::Index;
  using Value = typename R::Value;
  using Run = Vector<typename R::Input, kWidth>;
  constexpr int kDown = kThreads / kAcross;
  int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  Index position = Index(blockIdx.x) * kAcross + across;
  bool exists = position < r.kept.count;
  auto offsets = r.kept.offsets(exists ? position : 0);
  auto* x = r.x + offsets[1];
  Index terms = exists ? r.reduced.count : 0;

  wait_for_previous_grid();
  launch_dependents();
  Value totals[kWidth];
  typename R::Lift lifts[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    totals[i] = R::identity();
    lifts[i] = r.lifter(offsets, steps, i);
  }
  constexpr Index kStep = kDown * kUnroll;
  auto load = [&](Index term) { return Run::load(x + r.reduced.offsets(term)[0]); };
  for (Index first = blockIdx.y * kStep + down; first < terms; first += gridDim.y * kStep) {
    Run runs[kUnroll];
    if (first + kStep - kDown < terms) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) runs[u] = load(first + u * kDown);
    } else {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        runs[u] = Run::all(Wide<typename R::Input>(R::padding()));
        if (first + u * kDown < terms) runs[u] = load(first + u * kDown);
      }
    }
    // A batch is added up by itself first, which shortens the chain that rounding errors grow
    // along.
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      auto batch = lifts[i](Value(runs[0].unpack()[i]));
#pragma unroll
      for (int u = 1; u < kUnroll; ++u)
        batch = R::combine(batch, lifts[i](Value(runs[u].unpack()[i])));
      totals[i] = R::combine(totals[i], batch);
    }
  }

  if constexpr (kDown > 1) {
    __shared__ Value shared[kWidth][kThreads];
#pragma unroll
    for (int half = kDown / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (half <= down && down < 2 * half) shared[i][threadIdx.x] = totals[i];
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (down < half) totals[i] = R::combine(totals[i], shared[i][threadIdx.x + half * kAcross]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (exists && down == 0) r.store(offsets[0] + i * steps[0], blockIdx.y, totals[i]);
  }
}

}  // namespace ok
