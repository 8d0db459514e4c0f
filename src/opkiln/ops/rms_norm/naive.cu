// A block for each row, and the formulas as they are written: two passes over the row.
//
// The weight's gradient is a sum down the columns, across blocks. So each block takes many rows and
// keeps a row of partial sums, and a second kernel adds those up in a fixed order.
#include "collective.cuh"
#include "rows.h"

namespace ok {

constexpr Place<0> kOut;  // y, or x's gradient
constexpr Place<1> kX;
constexpr Place<2> kWeight;
constexpr Place<3> kGrad;

template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void rms_norm_naive(Rows rows, W eps) {
  using Index = typename Rows::Index;
  auto row = rows[blockIdx.x];

  W squares = 0;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    squares += row.get(kX, i) * row.get(kX, i);
  W r = rsqrt(group_reduce<kThreads, Combining<Plus>>(squares) / rows.length + eps);

  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    row.set(kOut, i, row.get(kX, i) * r * row.get(kWeight, i));
}

template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void rms_norm_grad_naive(Rows rows, W eps, W* partials) {
  using Index = typename Rows::Index;
  W* own = partials + i64(blockIdx.x) * rows.length;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) own[i] = 0;

  for (Index position = blockIdx.x; position < rows.space.count; position += gridDim.x) {
    auto row = rows[position];
    W squares = 0, dot = 0;
    for (Index i = threadIdx.x; i < rows.length; i += kThreads) {
      W x = row.get(kX, i);
      squares += x * x;
      dot += x * (row.get(kGrad, i) * row.get(kWeight, i));
    }
    auto sums = group_reduce<kThreads, Combining<Plus>>(Array<W, 2>{squares, dot});
    __syncthreads();

    W r = rsqrt(sums[0] / rows.length + eps), mean = sums[1] * r / rows.length;
    for (Index i = threadIdx.x; i < rows.length; i += kThreads) {
      W u = row.get(kX, i) * r, g = row.get(kGrad, i);
      row.set(kOut, i, r * (g * row.get(kWeight, i) - u * mean));
      own[i] += g * u;
    }
  }
}

}  // namespace ok
