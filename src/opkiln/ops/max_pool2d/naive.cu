// A thread for each output, or for each cell of the gradient, with the window read at run time.
// See `pool_one` and `gather_one` in pool.h. Divisions, bounds checks and loops that cannot unroll
// cost more than the memory does.
#include "pool.h"

namespace ok {

template <bool kBackward, class P>
__global__ void pool_naive(P pool, i64 count, int channels_last) {
  auto position = typename P::Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (position < count) pool.template one<kBackward>(position, channels_last);
}

}  // namespace ok
