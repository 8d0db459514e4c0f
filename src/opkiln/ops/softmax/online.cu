// Two passes instead of three: the maximum and the sum are found together.
//
// Whenever a larger element turns up, the sum so far is rescaled to the new maximum. That step is
// `merge` in rules.cuh, and it is also the heart of FlashAttention.
#include "rows.h"
#include "rules.cuh"

namespace ok {

template <int kThreads, class Rows>
__global__ void softmax_online(Rows rows) {
  using Rule = RuleFor<Rows>;
  using Index = typename Rows::Index;
  auto row = rows[blockIdx.x];

  auto summary = Rule::empty();
#pragma unroll 4
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) {
    auto x = row.get(1, i);
    auto max = quick_max(summary.max, x);
    summary = {max, summary.sum * quick_exp(summary.max - max) + quick_exp(x - max)};
  }
  auto map = Rule::map(group_reduce<kThreads, Rule>(summary));

#pragma unroll 4
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) row.set(i, map(row.get(1, i)));
}

}  // namespace ok
