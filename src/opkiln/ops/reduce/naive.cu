// The textbook reduction: a tree in shared memory.
//
// A block takes one part of one result. Each step halves the number of threads at work, and costs
// a barrier and a trip through shared memory.
#include "reduction.h"

namespace ok {

template <int kThreads, class R>
__global__ void reduce_naive(R r) {
  __shared__ typename R::Value tree[kThreads];
  auto offsets = r.kept.offsets(blockIdx.x);

  auto total = R::identity();
  for (typename R::Index i = blockIdx.y * kThreads + threadIdx.x; i < r.reduced.count;
       i += gridDim.y * kThreads) {
    total = R::combine(total, r.term(offsets, i));
  }
  tree[threadIdx.x] = total;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half)
      tree[threadIdx.x] = R::combine(tree[threadIdx.x], tree[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) r.store(offsets[0], blockIdx.y, tree[0]);
}

}  // namespace ok
