// A block for each row, and the formulas as they are written: two passes over the row.
//
// The weight's gradient is a sum down the columns, across blocks. So each block takes many rows and
// keeps a row of partial sums, and a second kernel adds those up in a fixed order.
#include "collective.cuh"
#include "rows.h"

namespace ok {

constexpr int kX = 1, kWeight = 2, kGrad = 3;

template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void rms_norm_naive(Rows rows, W eps) {
  using Index = typename Rows::Index;
  auto row = rows[blockIdx.x];

  W squares = 0;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    squares += row.get(kX, i) * row.get(kX, i);
  W r = rsqrt(group_reduce<kThreads, Combining<Plus>>(squares) / rows.length + eps);

  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    row.set(i, row.get(kX, i) * r * row.get(kWeight, i));
}

// The two sums that a row's gradient needs, so that they share one reduction.
template <class W>
struct Sums {
  W squares, dot;
  OK_INLINE void add(W x, W pull) { squares += x * x, dot += x * pull; }
  OK_INLINE Sums operator+(Sums other) const { return {squares + other.squares, dot + other.dot}; }
};

template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void rms_norm_grad_naive(Rows rows, W eps, W* partials) {
  using Index = typename Rows::Index;
  W* own = partials + i64(blockIdx.x) * rows.length;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) own[i] = 0;

  for (Index position = blockIdx.x; position < rows.space.count; position += gridDim.x) {
    auto row = rows[position];
    Sums<W> sums = {};
    for (Index i = threadIdx.x; i < rows.length; i += kThreads)
      sums.add(row.get(kX, i), row.get(kGrad, i) * row.get(kWeight, i));
    sums = group_reduce<kThreads, Combining<Plus>>(sums);
    __syncthreads();

    W r = rsqrt(sums.squares / rows.length + eps), mean = sums.dot * r / rows.length;
    for (Index i = threadIdx.x; i < rows.length; i += kThreads) {
      W u = row.get(kX, i) * r, g = row.get(kGrad, i);
      row.set(i, r * (g * row.get(kWeight, i) - u * mean));
      own[i] += g * u;
    }
  }
}

// A block of kWarp x kWarp threads takes kWarp columns. Each warp sums some of the parts.
template <class T>
__global__ void rms_norm_add_parts(T* sums, const Wide<T>* partials, i64 parts, i64 length) {
  __shared__ Wide<T> of_warp[kWarp][kWarp + 1];
  i64 first = i64(blockIdx.x) * kWarp;
  Wide<T> sum = 0;
  if (first + threadIdx.x < length) {
#pragma unroll 8
    for (i64 part = threadIdx.y; part < parts; part += kWarp)
      sum += partials[part * length + first + threadIdx.x];
  }
  of_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  sum = Combining<Plus>::across<kWarp>(of_warp[threadIdx.x][threadIdx.y]);
  if (threadIdx.x == 0 && first + threadIdx.y < length) sums[first + threadIdx.y] = narrow<T>(sum);
}

}  // namespace ok
