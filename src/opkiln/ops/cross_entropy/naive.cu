// A block for each row, and the formulas as they are written: one pass for the maximum, one for the
// sums, and one more for the gradient. Unlike PyTorch's, even this stores no log-probabilities.
#include "collective.cuh"
#include "elementary.h"
#include "rows.h"

namespace ok {

template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void cross_entropy_naive(Rows rows, i64 ignore_index, W smoothing) {
  using Index = typename Rows::Index;
  constexpr Place<0> kLogits;
  constexpr Place<1> kTarget;
  constexpr Place<2> kLoss;
  constexpr Place<3> kCounted;
  constexpr Place<4> kStats;
  auto row = rows[blockIdx.x];

  W max = -infinity<W>();
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    max = quick_max(max, row.get(kLogits, i));
  max = group_reduce<kThreads, Combining<Larger>>(max);

  Array<W, 2> sums = {};
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    sums = sums + Array<W, 2>{exp(row.get(kLogits, i) - max), max - row.get(kLogits, i)};
  sums = group_reduce<kThreads, Combining<Plus>>(sums);
  if (threadIdx.x > 0) return;

  i64 target = row.get(kTarget);
  W loss = 0 <= target && target < rows.length ? max - row.get(kLogits, target) : not_a_number<W>();
  if (smoothing > 0) loss = (1 - smoothing) * loss + smoothing * sums[1] / rows.length;
  row.set(kLoss, 0, target == ignore_index ? 0 : loss + log(sums[0]));
  row.set(kCounted, 0, W(target != ignore_index));
  row.set(kStats, 0, max), row.set(kStats, 1, 1 / sums[0]);
}

template <int kThreads, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void cross_entropy_grad_naive(Rows rows, i64 ignore_index, W smoothing) {
  constexpr Place<0> kOut;
  constexpr Place<1> kLogits;
  constexpr Place<2> kTarget;
  constexpr Place<3> kGrad;
  constexpr Place<4> kCount;
  constexpr Place<5> kStats;
  auto row = rows[blockIdx.x];

  i64 target = row.get(kTarget);
  W factor =
      0 <= target && target < rows.length ? row.get(kGrad) / row.get(kCount) : not_a_number<W>();
  for (typename Rows::Index i = threadIdx.x; i < rows.length; i += kThreads) {
    W p = exp(row.get(kLogits, i) - row.get(kStats, 0)) * row.get(kStats, 1);
    W q = smoothing / rows.length + (i == target ? 1 - smoothing : 0);
    row.set(kOut, i, target == ignore_index ? 0 : (p - q) * factor);
  }
}

}  // namespace ok
