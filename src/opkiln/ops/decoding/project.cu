// The linear layers of a decoding step, each with the work on either side of it:
//
//   out = activation(norm(x) W^T + bias) * (norm(x) U^T + bias of U) + residual
//
// x has a row for each sequence, so there is little arithmetic, and the time is that of reading W.
// A block takes tiles of 16 lines of W in turn, and its warps share out k, as in sliced-K. W does
// not depend on the previous kernel, so a block starts early and reads its first weights meanwhile,
// which keeps the memory busy from one launch to the next.
#include "../activation/activation.h"
#include "ptx/dependent_launch.cuh"
#include "tf32x3.cuh"
#include "values.cuh"

namespace ok {

enum class Activation : int { kNone, kSilu, kGelu, kGeluTanh, kRelu };

constexpr int kLines = 16;

template <class T>
struct Layer {
  const T *weight, *bias;
  T* out;
  int first_tile, lines, line_step, inner_step;
};

template <class T>
struct Projection {
  const T *x, *residual;
  Norm<T> norm;
  Layer<T> layers[3];  // These share x, as Q, K and V do. With `is_gated` they are W and U.
  int rows, depth, tiles, is_gated;
  Activation activation;
};

template <class T>
OK_INLINE float activate(Activation activation, float x) {
  float y = x;
  if (activation == Activation::kSilu) Silu<T>()(y, x);
  if (activation == Activation::kGelu) Gelu<T>()(y, x);
  if (activation == Activation::kGeluTanh) GeluTanh<T>()(y, x);
  if (activation == Activation::kRelu) Relu<T>()(y, x);
  return rounded<T>(y);
}

// Line i of a tile. A gated tile has 8 lines of W, and then the same 8 of U.
template <class T>
struct Line {
  const Layer<T>* layer;
  int index;

  OK_INLINE Line(const Projection<T>& p, int tile, int i) : layer(p.layers) {
    if (p.is_gated) {
      layer += i / (kLines / 2);
      index = tile * (kLines / 2) + i % (kLines / 2);
    } else {
      layer += (tile >= p.layers[1].first_tile) + (tile >= p.layers[2].first_tile);
      index = (tile - layer->first_tile) * kLines + i;
    }
  }

  // A line past the end repeats the last one, and its result is dropped.
  OK_INLINE const T* start() const {
    return layer->weight + i64(smaller(index, layer->lines - 1)) * layer->line_step;
  }
};

// Loads 16 bytes of a line. With kDense they are one aligned vector, which is read only once and so
// is kept out of the L1 cache. The L2 cache fetches its neighbours too, which the next steps need.
template <bool kDense, class T>
OK_INLINE Run<T> load_weights(const T* line, int k, int inner_step) {
  Run<T> run;
  if constexpr (kDense) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(run.words[0]), "=r"(run.words[1]), "=r"(run.words[2]), "=r"(run.words[3])
                 : "l"(line + k));
  } else {
    Array<T, kRun<T>> elements;
#pragma unroll
    for (int e = 0; e < kRun<T>; ++e) elements[e] = line[i64(k + e) * inner_step];
    run = bit_cast<Run<T>>(elements);
  }
  return run;
}

// sums += W x^T for one step, where this thread has lines g and g + 8 of W, and row g of x.
template <class T>
OK_INLINE void multiply(float (&sums)[4], const Run<T> (&w)[2], const Run<T>& x) {
  if constexpr (kSame<T, float>) {
    Tf32Parts<4> left;
    Tf32Parts<2> right;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      left.set<true>(e / 2, e % 2 * 2, w[0].words[e]);
      left.set<true>(e / 2, e % 2 * 2 + 1, w[1].words[e]);
      right.set<true>(e / 2, e % 2, x.words[e]);
    }
    add_product(sums, left, right);
  } else {
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      mma_m16n8k16<T>(sums, {w[0].words[e], w[1].words[e], w[0].words[e + 1], w[1].words[e + 1]},
                      {x.words[e], x.words[e + 1]});
    }
  }
}

// Puts norm(x) in shared memory, in rows of `pitch` elements, once the previous kernel has ended.
template <class T>
OK_INLINE void stage_normalized(const Projection<T>& p, T* staged, int pitch, Moments* moments) {
  auto for_each_run = [&](int rows, auto visit) {
#pragma unroll 2
    for (int e = threadIdx.x * kRun<T>; e < rows * p.depth; e += blockDim.x * kRun<T>)
      visit(e / p.depth, e % p.depth);
  };
  auto copy = [&](T* to, const T* from, int rows) {
    for_each_run(rows, [&](int row, int k) {
      Run<T>::load(from + row * p.depth + k).store(to + row * pitch + k);
    });
    return to;
  };
  Norm<T> norm = p.norm;
  norm.weight = copy(staged + p.rows * pitch, norm.weight, 1);
  if (norm.bias) norm.bias = copy(staged + (p.rows + 1) * pitch, norm.bias, 1);
  wait_for_previous_grid();
  copy(staged, p.x, p.rows);
  __syncthreads();
  for (int row = threadIdx.x / kWarp; row < p.rows; row += blockDim.x / kWarp) {
    Moments found = moments_of<2>(staged + row * pitch, p.depth, norm);
    if (threadIdx.x % kWarp == 0) moments[row] = found;
  }
  __syncthreads();
  for_each_run(p.rows, [&](int row, int k) {
    T* at = staged + row * pitch + k;
    norm.applied(Run<T>::load(at), moments[row], k).store(at);
  });
  __syncthreads();
}

// x has at most kRows rows, and a block has a thread for each result of a tile. A warp has the
// weights of kSteps steps in flight at once.
template <class T, int kRows, bool kDense, int kSteps, int kMostWarps>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    decode_project(const __grid_constant__ Projection<T> p) {
  static_assert(kRows % 8 == 0, "an mma takes 8 rows of x");
  constexpr int kStepDepth = 4 * kRun<T>, kDepth = kSteps * kStepDepth;
  extern __shared__ __align__(16) unsigned char staged[];
  __shared__ Moments moments[kRows];
  __shared__ float shares[kMostWarps][kRows][kLines + 4];
  int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, own_k = warp * kDepth + t * kRun<T>;
  int row = threadIdx.x / kLines, line = threadIdx.x % kLines;
  launch_dependents();

  // Start on the weights, which need not wait for the previous kernel.
  Run<T> w[kSteps][2];
  auto load = [&](int tile, int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Line<T> from(p, tile, g + 8 * half);
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        w[s][half] = {};
        if (int k = first + own_k + s * kStepDepth; k < p.depth)
          w[s][half] = load_weights<kDense>(from.start(), k, from.layer->inner_step);
      }
    }
  };
  load(blockIdx.x, 0);

  // One step more in the pitch puts neighbouring rows in different banks.
  int pitch = p.depth + (p.norm.weight ? kStepDepth : 0);
  const T* x = p.norm.weight ? reinterpret_cast<T*>(staged) : p.x;
  if (p.norm.weight) stage_normalized(p, reinterpret_cast<T*>(staged), pitch, moments);
  wait_for_previous_grid();

#pragma unroll 1
  for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    Line<T> own(p, tile, line);
    int at = row * own.layer->lines + own.index;
    bool is_kept = row < p.rows && own.index < own.layer->lines;
    T bias = is_kept && own.layer->bias ? own.layer->bias[own.index] : T();
    T residual = is_kept && p.residual ? p.residual[at] : T();

    // Multiply this warp's share of k. The last turn loads the start of the next tile.
    float sums[kRows / 8][4] = {};
#pragma unroll 1
    for (int first = 0; first < p.depth; first += warps * kDepth) {
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j) {
        Run<T> runs[kSteps] = {};
#pragma unroll
        for (int s = 0; s < kSteps; ++s) {
          if (int k = first + own_k + s * kStepDepth; 8 * j + g < p.rows && k < p.depth)
            runs[s] = Run<T>::load(x + (8 * j + g) * pitch + k);
        }
        __syncwarp();  // Without this, the assembler saves registers by loading one step at a time.
#pragma unroll
        for (int s = 0; s < kSteps; ++s) multiply<T>(sums[j], w[s], runs[s]);
      }
      bool is_last = first + warps * kDepth >= p.depth;
      int next = is_last ? tile + gridDim.x : tile;
      if (next < p.tiles) load(next, is_last ? 0 : first + warps * kDepth);
    }
#pragma unroll
    for (int e = 0; e < kRows / 2; ++e)
      shares[warp][e / 4 * 8 + 2 * t + e % 2][g + e / 2 % 2 * 8] = sums[e / 4][e % 4];
    __syncthreads();

    // Add up the warps' shares, always in the same order, and round wherever the plain layers do.
    if (2 * warp < p.rows) {
      float sum = widen(bias);
#pragma unroll
      for (int other = 0; other < kMostWarps; ++other)
        sum += other < warps ? shares[other][row][line] : 0;
      sum = rounded<T>(sum);
      float up = exchange(sum, kLines / 2), y = activate<T>(p.activation, sum);
      if (p.is_gated) y = rounded<T>(y * up);
      if (is_kept && own.layer->out) own.layer->out[at] = narrow<T>(y + widen(residual));
    }
    __syncthreads();
  }
}

}  // namespace ok
