// Two passes instead of three: the maximum and the sum are found together.
//
// Whenever a larger element turns up, the sum so far is rescaled to the new maximum. This "online
// softmax" is `merge` in rules.h, and it is also the heart of FlashAttention.
#include "rows/merging.cuh"
#include "rules.h"

namespace ok {

template <int kThreads, class Rows>
__global__ void softmax_online(Rows rows) {
  using W = Wide<typename Rows::Stored>;
  using Index = typename Rows::Index;
  constexpr Place<0> kY;
  constexpr Place<1> kX;
  auto row = rows[blockIdx.x];

  auto s = Softmax<W>::empty();
#pragma unroll 4
  for (Index i = threadIdx.x; i < rows.length; i += kThreads) {
    W x = row.get(kX, i), max = quick_max(s.max, x);
    s = {max, s.sum * quick_exp(s.max - max) + quick_exp(x - max)};
  }
  s = group_reduce<kThreads, Merging<Softmax<W>>>(s);

  W scale = reciprocal(s.sum);
#pragma unroll 4
  for (Index i = threadIdx.x; i < rows.length; i += kThreads)
    row.set(kY, i, quick_exp(row.get(kX, i) - s.max) * scale);
}

}  // namespace ok
