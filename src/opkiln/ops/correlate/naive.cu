// A thread for each output. Every multiplication takes two loads, so the L1 cache sets the pace.
#include "correlation.h"

namespace ok {

template <class C>
__global__ void correlate_naive(C c) {
  i64 position = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (position >= i64(c.batch.count) * c.outputs) return;
  auto row = c[position / c.outputs];
  row.set(position % c.outputs, row.output(position % c.outputs, c.taps));
}

}  // namespace ok
