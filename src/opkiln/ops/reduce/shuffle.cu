// The tree moves into registers: a warp's lanes read each other's values with shuffles.
//
// Only one value for each warp passes through shared memory, behind a single barrier; see
// `group_reduce`. What still holds it back is that a thread has few bytes in flight.
#include "collective.cuh"
#include "reduction.h"

namespace ok {

template <int kThreads, class R>
__global__ void reduce_shuffle(R r) {
  auto offsets = r.kept.offsets(blockIdx.x);

  auto total = R::identity();
  for (typename R::Index i = blockIdx.y * kThreads + threadIdx.x; i < r.reduced.count;
       i += gridDim.y * kThreads) {
    total = R::combine(total, r.term(offsets, i));
  }
  total = group_reduce<kThreads, Combining<R>>(total);
  if (threadIdx.x == 0) r.store(offsets[0], blockIdx.y, total);
}

}  // namespace ok
