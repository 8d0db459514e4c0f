// Every element of a diagonal lies in a sector of its own, so nothing can coalesce. All that counts
// is to have as many loads in flight as there can be: kLanes threads share each diagonal.
#include "collective.cuh"
#include "diagonals.h"

namespace ok {

template <int kThreads, int kLanes, class D>
__global__ void __launch_bounds__(kThreads) trace(D diagonals) {
  using Index = typename D::Index;
  Index position = Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  bool exists = position < diagonals.batch.count;
  auto diagonal = diagonals[exists ? position : 0];

  typename D::Value sum = {};
  for (Index i = threadIdx.x % kLanes; exists && i < diagonals.length; i += kLanes)
    sum = sum + diagonal.get(i);
  sum = group_reduce<kLanes, Combining<Plus>>(sum);
  if (exists && threadIdx.x % kLanes == 0) diagonal.set_sum(sum);
}

// The matrices have been filled with zeros.
template <int kThreads, int kLanes, class D>
__global__ void __launch_bounds__(kThreads) trace_grad(D diagonals) {
  using Index = typename D::Index;
  Index position = Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  if (position >= diagonals.batch.count) return;
  auto diagonal = diagonals[position];
  for (Index i = threadIdx.x % kLanes; i < diagonals.length; i += kLanes) diagonal.spread_to(i);
}

}  // namespace ok
