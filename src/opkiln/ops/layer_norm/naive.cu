// A block for each row, and the formulas as they are written: three passes over the row, for the
// mean, the variance and the result.
//
// The variance is taken about the mean, since mean(x^2) - mean(x)^2 cancels where the mean is
// large.
#include "collective.cuh"
#include "rows.h"

namespace ok {

constexpr Place<0> kOut;  // y, or x's gradient
constexpr Place<1> kX;
constexpr Place<2> kWeight;
constexpr Place<3> kBias, kGrad;  // of the forward pass, and of the gradient
constexpr Place<4> kStats;

template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void layer_norm_naive(Rows rows, W eps) {
  using Index = typename Rows::Index;
  auto row = rows[blockIdx.x];

  W total = 0;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) total += row.get(kX, i);
  W mean = group_reduce<kThreads, Combining<Plus>>(total) / rows.length;
  __syncthreads();

  W squares = 0;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    squares += (row.get(kX, i) - mean) * (row.get(kX, i) - mean);
  W r = rsqrt(group_reduce<kThreads, Combining<Plus>>(squares) / rows.length + eps);

  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    row.set(kOut, i, (row.get(kX, i) - mean) * r * row.get(kWeight, i) + row.get(kBias, i));
  if (threadIdx.x == 0) row.set(kStats, 0, mean), row.set(kStats, 1, r), row.set(kStats, 2, W(0));
}

// Writes one row of dx in two passes, and calls also(i, g, u) on each of this thread's elements.
template <int kThreads, class Rows, class Also, class W = Wide<typename Rows::Stored>>
__device__ void gradient_of_row(const Rows& rows, typename Rows::Index position, Also also) {
  using Index = typename Rows::Index;
  auto row = rows[position];
  W center = row.get(kStats, 0), r = row.get(kStats, 1), shift = row.get(kStats, 2);
  auto u = [&](Index i) { return (row.get(kX, i) - center) * r - shift; };
  auto gw = [&](Index i) { return row.get(kGrad, i) * row.get(kWeight, i); };

  Array<W, 2> sums = {};
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    sums = sums + Array<W, 2>{gw(i), gw(i) * u(i)};
  sums = group_reduce<kThreads, Combining<Plus>>(sums);

  for (Index i = threadIdx.x; i < rows.length; i += kThreads) {
    row.set(kOut, i, r * (gw(i) - (sums[0] + u(i) * sums[1]) / rows.length));
    also(i, row.get(kGrad, i), u(i));
  }
}

template <int kThreads, class Rows>
__global__ void layer_norm_grad_naive(Rows rows) {
  gradient_of_row<kThreads>(rows, blockIdx.x, [](auto...) {});
}

// The parameters' gradients are sums down the columns, across blocks. So each block takes many rows
// and keeps partial sums, and later kernels add those up in a fixed order.
template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void layer_norm_affine_grad_naive(Rows rows, W* of_weight, W* of_bias) {
  using Index = typename Rows::Index;
  W *dw = of_weight + i64(blockIdx.x) * rows.length, *db = of_bias + i64(blockIdx.x) * rows.length;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) dw[i] = db[i] = 0;

  for (Index position = blockIdx.x; position < rows.space.count; position += gridDim.x) {
    gradient_of_row<kThreads>(rows, position,
                              [&](Index i, W g, W u) { dw[i] += g * u, db[i] += g; });
    __syncthreads();
  }
}

}  // namespace ok
