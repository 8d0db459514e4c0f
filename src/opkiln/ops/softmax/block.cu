// One read for each row: it waits in registers while its summary is found.
//
// That is the least traffic there can be. kLanes threads share a row, from one for the shortest up
// to a whole block, and each issues all of its 16-byte loads before it uses any.
#include "held.cuh"

namespace ok {

template <int kThreads, int kLanes, int kWidth, int kCount, bool kRagged, class Rows>
__global__ void __launch_bounds__(kThreads) softmax_block(Rows rows) {
  auto position = typename Rows::Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  Share<Rows, kLanes, kWidth, kCount, kRagged> share(rows, position, threadIdx.x % kLanes);
  share.finish(group_reduce<kLanes, RuleFor<Rows>>(share.summarize()));
}

}  // namespace ok
