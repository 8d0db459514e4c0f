// The tuned reduction, where memory runs along a result's terms.
//
// kLanes threads share a result. Each keeps kUnroll 16-byte loads in flight and adds them up in
// registers, so that the shuffles at the end are a small part of the work.
#include "collective.cuh"
#include "ptx/dependent_launch.cuh"
#include "reduction.h"
#include "vector.cuh"

namespace ok {

// r.reduced counts vectors. If kRagged, the terms are instead one dense run of `length` elements
// that may start and end inside a vector, and the first 2 kWidth lanes take those ends.
template <int kThreads, int kLanes, int kWidth, int kUnroll, bool kRagged, class R>
__global__ void __launch_bounds__(kThreads) reduce_rows(R r, typename R::Index length) {
  using Index = typename R::Index;
  using Value = typename R::Value;
  using Run = Vector<typename R::Input, kWidth>;
  Index result = Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  int lane = threadIdx.x % kLanes;
  bool exists = result < r.kept.count;
  auto offsets = r.kept.offsets(exists ? result : 0);
  auto* x = r.x + offsets[1];
  Index vectors = exists ? r.reduced.count : 0;

  wait_for_previous_grid();
  launch_dependents();
  auto lift = r.lifter(offsets);
  Value totals[kWidth];
#pragma unroll
  for (auto& total : totals) total = R::identity();
  if (kRagged && exists) {
    Index head = -(u64(x) / sizeof(*x)) % kWidth;
    vectors = (length - head) / kWidth;
    Index edge = lane < head ? lane : lane + vectors * kWidth;
    if (blockIdx.y == 0 && edge < length) totals[0] = lift(Value(widen(x[edge])));
    x += head;
  }

  auto load = [&](Index vector) { return Run::load(x + r.reduced.offsets(vector)[0]); };
  auto add = [&](Run run) {
    auto values = run.unpack();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) totals[i] = R::combine(totals[i], lift(Value(values[i])));
  };
  constexpr Index kStep = kLanes * kUnroll;
  Index first = blockIdx.y * kStep + lane;
  Run runs[kUnroll];
  for (; first + kStep - kLanes < vectors; first += gridDim.y * kStep) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) runs[u] = load(first + u * kLanes);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) add(runs[u]);
  }
#pragma unroll
  for (int u = 0; u < kUnroll - 1; ++u) {
    if (first + u * kLanes < vectors) runs[u] = load(first + u * kLanes);
  }
#pragma unroll
  for (int u = 0; u < kUnroll - 1; ++u) {
    if (first + u * kLanes < vectors) add(runs[u]);
  }

#pragma unroll
  for (int half = kWidth / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) totals[i] = R::combine(totals[i], totals[i + half]);
  }
  auto total = group_reduce<kLanes, Combining<R>>(totals[0]);
  if (exists && lane == 0) r.store(offsets[0], blockIdx.y, total);
}

}  // namespace ok
