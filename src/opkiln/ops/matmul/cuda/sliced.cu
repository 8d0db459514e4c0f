// Products with few rows, or few outputs, on tensor cores from sm_80 ("sliced-K").
//
// Such a product is over before a pipeline would fill. So a block takes a tiny tile, and its warps
// share out k and add up at the end, in one launch. Operands go from global memory straight to the
// registers: a sum does not mind its order, so each thread may take any run of neighbouring k, as
// long as it takes the same run of a and of b.
#include "../product.h"
#include "accumulator.cuh"
#include "ptx/dependent_launch.cuh"
#include "tf32x3.cuh"

namespace ok {

// This thread's 16 bytes of each of kLines / 8 lines, for kSteps steps. With kDense they are one
// aligned vector, and otherwise they may have any stride.
template <int kLines, int kSteps, bool kDense, class T>
struct Slice {
  static constexpr int kRun = 16 / sizeof(T), kStepDepth = 4 * kRun;
  Vector<T, kRun> at[kSteps][kLines / 8] = {};

  template <class Index>
  OK_INLINE Slice(const Lines<T, Index>& from, Index first_line, Index first_k, Index end) {
#pragma unroll
    for (int i = 0; i < kLines / 8; ++i) {
      Index line = first_line + 8 * i + threadIdx.x % kWarp / 4;
      Index k = first_k + threadIdx.x % 4 * kRun, left = line < from.count ? end - k : 0;
      const T* start = from.at(line, k);
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        if constexpr (kDense) {
          if (s * kStepDepth < left) at[s][i] = Vector<T, kRun>::load(start + s * kStepDepth);
        } else {
          Array<T, kRun> run = {};
#pragma unroll
          for (int e = 0; e < kRun; ++e) {
            if (s * kStepDepth + e < left) run[e] = start[(s * kStepDepth + e) * from.inner_step];
          }
          at[s][i] = bit_cast<Vector<T, kRun>>(run);
        }
      }
    }
  }

  // Returns word w of the line 8 i lower, or 0 past the last line.
  OK_INLINE u32 word(int s, int i, int w) const {
    return 8 * i < kLines ? at[s][i % (kLines / 8)].words[w] : 0;
  }
};

// sums += a b for step s, where a has kHeight lines.
template <class T, int kHeight, int kWidth, class A, class B>
OK_INLINE void multiply_step(Accumulator<kHeight, kWidth>& sums, const A& a, const B& b, int s) {
  auto of_a = [&](int i, int half, int e) { return a.word(s, 2 * i + e % 2, 2 * half + e / 2); };
  if constexpr (kSame<T, float>) {
    Tf32Parts<4> left[kHeight / 16];
#pragma unroll
    for (int e = 0; e < kHeight / 2; ++e)
      left[e / 8].template set<true>(e / 4 % 2, e % 4, of_a(e / 8, e / 4 % 2, e % 4));
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      Tf32Parts<2> right;
#pragma unroll
      for (int e = 0; e < 4; ++e) right.template set<true>(e / 2, e % 2, b.word(s, j, e));
#pragma unroll
      for (int i = 0; i < kHeight / 16; ++i) add_product(sums.at[i][j], left[i], right);
    }
  } else {
#pragma unroll
    for (int e = 0; e < kHeight * kWidth / 64; ++e) {
      int j = e % (kWidth / 8), i = e / (kWidth / 8) % (kHeight / 16),
          half = e * 128 / (kHeight * kWidth);
      mma_m16n8k16<T>(sums.at[i][j],
                      {of_a(i, half, 0), of_a(i, half, 1), of_a(i, half, 2), of_a(i, half, 3)},
                      {b.word(s, j, 2 * half), b.word(s, j, 2 * half + 1)});
    }
  }
}

// The parts of an infinity are NaN, so a float32 sum that is NaN is made again without them.
template <class P, class Index>
OK_INLINE float plain_sum(const typename P::One& one, Index row, Index column, Index k, Index end) {
  float sum = 0;
#pragma unroll 1
  for (; k < end; ++k) sum += widen(*one.a.at(row, k)) * widen(*one.b.at(column, k));
  return sum;
}

// A warp has the loads of kSteps steps in flight at once. blockDim.x / 32 warps share the tile.
template <int kHeight, int kWidth, int kSteps, int kMostWarps, bool kADense, bool kBDense, class P>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1) matmul_sliced(P p) {
  using T = typename P::Stored;
  using Index = typename P::Index;
  constexpr int kDepth = kSteps * 64 / sizeof(T), kPitch = kWidth | 8;
  __shared__ __align__(8) float shares[kMostWarps][kHeight][kPitch];
  auto tile = p.tile(blockIdx.x, kHeight, kWidth);
  auto one = p[tile.matrix];
  Index begin = blockIdx.y * p.per_split, end = smaller(p.k, begin + p.per_split);
  int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp, column = threadIdx.x % kWidth;
  launch_dependents();
  wait_for_previous_grid();
  T bias = p.stored_bias(tile.column + column);

  Accumulator<larger(kHeight, 16), kWidth> sums;
#pragma unroll 1
  for (Index k = begin + warp * kDepth; k < end; k += warps * kDepth) {
    Slice<kWidth, kSteps, kBDense, T> b(one.b, tile.column, k, end);
    Slice<kHeight, kSteps, kADense, T> a(one.a, tile.row, k, end);
    __syncwarp();  // Without this, the assembler saves registers by loading one step at a time.
#pragma unroll
    for (int s = 0; s < kSteps; ++s) multiply_step<T>(sums, a, b, s);
  }

  // Add up the warps' shares, always in the same order.
  sums.template store<true>(Matrix<float>{shares[warp][0], kPitch, 1}, 0, kHeight, kWidth);
  __syncthreads();
#pragma unroll 1
  for (int row = threadIdx.x / kWidth; row < kHeight; row += blockDim.x / kWidth) {
    float sum = 0;
#pragma unroll 4
    for (int w = 0; w < warps; ++w) sum += shares[w][row][column];
    Index at[] = {tile.row + row, tile.column + column};
    if (kSame<T, float> && sum != sum && at[0] < p.m && at[1] < p.n)
      sum = plain_sum<P>(one, at[0], at[1], begin, end);
    p.put(one, blockIdx.y, at[0], at[1], sum, bias);
  }
}

}  // namespace ok
