// A persistent kernel has one block on each SM, and a block stays for many items of work. That
// lets the loads for the next item run under the epilogue of this one.
#pragma once
#include "numeric.h"

namespace ok {

// Returns the item that this cluster takes in a round. Odd rounds are dealt backwards, so if the
// items' work rises or falls steadily, every cluster gets about the same in all.
template <int kCluster = 1>
OK_INLINE u32 item_of_round(u32 round) {
  u32 clusters = gridDim.x / kCluster, own = blockIdx.x / kCluster;
  return round * clusters + (round % 2 ? clusters - 1 - own : own);
}

}  // namespace ok
