// One read for each row, where a row is too long for one block's registers (sm_90 and later).
//
// A cluster of up to 16 blocks holds the row, and the blocks swap their summaries through each
// other's shared memory. The blocks stay small, so that several share a multiprocessor and some
// load while others store. A second read would cap the rate at two thirds of the limit.
#include "cluster.cuh"
#include "held.cuh"

namespace ok {

template <int kThreads, int kBlocks, int kWidth, int kCount, bool kRagged, class Rows>
__global__ void __launch_bounds__(kThreads) softmax_cluster(Rows rows) {
  using Rule = RuleFor<Rows>;
  __shared__ Mailbox<typename Rule::Summary, kBlocks> mailbox;
  mailbox.open();

  u32 rank = blockIdx.x % kBlocks;
  Share<Rows, kBlocks * kThreads, kWidth, kCount, kRagged> share(rows, blockIdx.x / kBlocks,
                                                                 rank * kThreads + threadIdx.x);
  mailbox.exchange(group_reduce<kThreads, Rule>(share.summarize()), rank);
  share.finish(Rule::template across<kBlocks>(mailbox.from[threadIdx.x % kBlocks]));
}

}  // namespace ok
