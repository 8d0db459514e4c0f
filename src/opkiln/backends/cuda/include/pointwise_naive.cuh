// The textbook pointwise kernel: a thread for each element.
//
// Its accesses coalesce, but each thread has only a few bytes in flight, and memory reaches its
// full rate only when tens of kilobytes per multiprocessor are on their way at once.
#pragma once
#include "operand.h"

namespace ok {

template <class F, class Space, class... Operands>
__global__ void pointwise_naive(F f, Space space, Operands... operands) {
  using Index = typename Space::Index;
  Index position = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (position < space.count) apply_at(f, space.offsets(position), Slot<Operands>{operands}...);
}

}  // namespace ok
