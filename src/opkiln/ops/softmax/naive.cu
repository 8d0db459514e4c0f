// A block for each row, and the formula as it is written: three passes over the row.
//
// Subtracting the maximum changes nothing in exact arithmetic and keeps exp from overflowing.
// Once the rows in flight outgrow the caches, every pass reads memory again.
#include "collective.cuh"
#include "elementary.h"
#include "rows.h"

namespace ok {

template <int kThreads, class Rows>
__global__ void softmax_naive(Rows rows) {
  using W = Wide<typename Rows::Stored>;
  using Index = typename Rows::Index;
  constexpr Place<0> kY;
  constexpr Place<1> kX;
  auto row = rows[blockIdx.x];

  W max = -infinity<W>();
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) max = quick_max(max, row.get(kX, i));
  max = group_reduce<kThreads, Combining<Larger>>(max);

  W sum = 0;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) sum += exp(row.get(kX, i) - max);
  sum = group_reduce<kThreads, Combining<Plus>>(sum);

  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    row.set(kY, i, exp(row.get(kX, i) - max) / sum);
}

// dx = y (dy - sum(dy y)), in two passes.
template <int kThreads, class Rows>
__global__ void softmax_grad_naive(Rows rows) {
  using W = Wide<typename Rows::Stored>;
  using Index = typename Rows::Index;
  constexpr Place<0> kDx;
  constexpr Place<1> kDy;
  constexpr Place<2> kY;
  auto row = rows[blockIdx.x];

  W dot = 0;
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    dot += row.get(kDy, i) * row.get(kY, i);
  dot = group_reduce<kThreads, Combining<Plus>>(dot);

  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    row.set(kDx, i, row.get(kY, i) * (row.get(kDy, i) - dot));
}

}  // namespace ok
