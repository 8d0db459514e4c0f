// The direct sum with its data in shared memory and a tile of outputs in each thread's registers.
//
// Neighbouring outputs share all but one of their samples. So a thread slides a window of
// registers along the signal, and two 16-byte loads feed 48 multiplications.
#include "correlation.h"
#include "vector.cuh"

namespace ok {

// For each thread. 12 floats are three 16-byte vectors, and that odd stride avoids bank conflicts.
constexpr int kOutputs = 12;
constexpr int kChunk = 384;  // taps staged at a time

// sums[r] += the sum over j below `taps` of x[r + j] h[j]. x may be read up to 3 past that.
template <class W>
OK_INLINE void slide_once(Array<W, kOutputs>& sums, const W* x, const W* h, int taps) {
  using Four = Vector<W, 4>;
  W own[kOutputs] = {};
  int j = 0;
  if (taps >= 4) {
    Array<W, 4> window[kOutputs / 4 + 1];
#pragma unroll
    for (int v = 0; v < kOutputs / 4; ++v) window[v + 1] = Four::load(x + 4 * v).unpack();
#pragma unroll 4
    for (; j + 4 <= taps; j += 4) {
#pragma unroll
      for (int v = 0; v < kOutputs / 4; ++v) window[v] = window[v + 1];
      window[kOutputs / 4] = Four::load(x + j + kOutputs).unpack();
      auto weights = Four::load(h + j).unpack();
#pragma unroll
      for (int k = 0; k < 4 * kOutputs; ++k) {
        int tap = k / kOutputs, r = k % kOutputs;
        own[r] += window[(r + tap) / 4][(r + tap) % 4] * weights[tap];
      }
    }
  }
  // The last taps are not padded with zeros, which would spread a NaN beyond its windows.
  if (j < taps) {
    auto window = Vector<W, kOutputs + 4>::load(x + j).unpack();
#pragma unroll
    for (int tap = 0; tap < 3; ++tap) {
#pragma unroll
      for (int r = 0; r < kOutputs; ++r) {
        if (j + tap < taps) own[r] += window[r + tap] * h[j + tap];
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kOutputs; ++r) sums[r] += own[r];
}

// Rounding errors grow along a chain of additions, so each kRun taps are summed by themselves.
template <class W>
OK_INLINE void slide(Array<W, kOutputs>& sums, const W* x, const W* h, int taps) {
  constexpr int kRun = 48;
#pragma unroll 1
  for (int j = 0; j < taps; j += kRun) slide_once(sums, x + j, h + j, smaller(kRun, taps - j));
}

// to[i] = get(i) for i below n, with several loads in flight for each thread.
template <int kThreads, class W, class Get>
OK_INLINE void stage(W* to, int n, Get get) {
  constexpr int kUnroll = kOutputs + 1;
  for (int first = threadIdx.x; first < n; first += kUnroll * kThreads) {
    W values[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      values[u] = first + u * kThreads < n ? get(first + u * kThreads) : 0;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (first + u * kThreads < n) to[first + u * kThreads] = values[u];
    }
  }
}

// With `redo`, only the tiles that it marks are computed: those that the FFT did not trust.
template <int kThreads, class C>
__global__ void __launch_bounds__(kThreads) correlate_tiled(C c, const u32* redo) {
  using W = typename C::W;
  using Index = typename C::Index;
  constexpr int kTile = kThreads * kOutputs;
  __shared__ Vector<W, kTile + kChunk + 4> staged_samples;
  __shared__ Vector<W, kChunk> staged_taps;
  W *x = reinterpret_cast<W*>(&staged_samples), *h = reinterpret_cast<W*>(&staged_taps);
  if (redo && !redo[blockIdx.x]) return;

  Index tiles = ceil_div<Index>(c.outputs, kTile), first = blockIdx.x % tiles * kTile;
  auto row = c[blockIdx.x / tiles];
  Array<W, kOutputs> sums = {};
  // Taps that would meet only padding are left out.
  Index begin = larger<Index>(0, c.padding - first - kTile),
        end = smaller(c.taps, c.samples + c.padding - first);
  for (Index tap = begin; tap < end; tap += kChunk) {
    int taps = smaller<Index>(kChunk, end - tap);
    stage<kThreads>(x, kTile + taps + 4, [&](int i) { return row.sample(first + tap + i); });
    for (int j = threadIdx.x; j < taps; j += kThreads) h[j] = row.tap(tap + j);
    __syncthreads();
    slide(sums, x + threadIdx.x * kOutputs, h, taps);
    __syncthreads();
  }

  // Back through shared memory, so that the stores coalesce.
  Vector<W, kOutputs>::pack(sums).store(x + threadIdx.x * kOutputs);
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kOutputs; ++r) {
    int i = r * kThreads + threadIdx.x;
    if (first + i < c.outputs) row.set(first + i, x[i]);
  }
#pragma unroll 1
  for (int i = threadIdx.x; c.padding && i < kTile && first + i < c.outputs; i += kThreads) {
    if (row.may_be_spoiled(first + i, c.taps, x[i]))
      row.set(first + i, row.template output<double>(first + i, c.taps));
  }
}

// The kernel's gradient has few outputs and very many taps. kLanes threads hold the outputs, and
// each such group takes its own kStretch taps of a step. Every group of every block leaves a
// partial sum, and a reduction adds those up.
template <int kThreads, int kLanes, int kStretch, class C>
__global__ void __launch_bounds__(kThreads) correlate_kernel_grad(C c, typename C::W* parts) {
  using W = typename C::W;
  using Index = typename C::Index;
  constexpr int kGroups = kThreads / kLanes, kTile = kLanes * kOutputs, kStep = kGroups * kStretch;
  __shared__ Vector<W, kTile + kStep + 4> staged_samples;
  __shared__ Vector<W, kStep> staged_taps;
  W *x = reinterpret_cast<W*>(&staged_samples), *h = reinterpret_cast<W*>(&staged_taps);
  int group = threadIdx.x / kLanes, own = threadIdx.x % kLanes * kOutputs;
  Index first = blockIdx.x * kTile, steps = ceil_div<Index>(c.taps, kStep);

  Array<W, kOutputs> sums = {};
  for (Index step = blockIdx.y; step < steps * c.batch.count; step += gridDim.y) {
    auto row = c[step / steps];
    Index tap = step % steps * kStep;
    int taps = smaller<Index>(kStep, c.taps - tap);
    stage<kThreads>(x, kTile + taps + 4, [&](int i) { return row.sample(first + tap + i); });
    stage<kThreads>(h, taps, [&](int j) { return row.tap(tap + j); });
    __syncthreads();
    slide(sums, x + group * kStretch + own, h + group * kStretch,
          smaller(kStretch, taps - group * kStretch));
    __syncthreads();
  }
#pragma unroll
  for (int r = 0; r < kOutputs; ++r) {
    if (first + own + r < c.outputs)
      parts[(i64(blockIdx.y) * kGroups + group) * c.outputs + first + own + r] = sums[r];
  }
}

}  // namespace ok
