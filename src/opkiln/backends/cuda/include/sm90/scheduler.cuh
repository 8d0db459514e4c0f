// A persistent kernel has one block on each SM, and a block stays for many items of work. That
// lets the loads for the next item run under the epilogue of this one.
#pragma once
#include "numeric.h"

namespace ok {

// Calls work(item, is_second) for this cluster's share of the items. Every role in the block must
// walk the same list. If `paired` is 1, each item has two halves, which are done one after the
// other; a long and a short piece of work can so be made into items of equal length.
template <int kCluster = 1, class Work>
OK_INLINE void for_each_item(u32 items, u32 paired, Work work) {
  for (u32 at = blockIdx.x / kCluster << paired; at < items << paired;) {
    u32 item = at >> paired, is_second = at & paired;
    work(item, is_second);
    at = is_second < paired ? at + 1 : (item + gridDim.x / kCluster) << paired;
  }
}

}  // namespace ok
