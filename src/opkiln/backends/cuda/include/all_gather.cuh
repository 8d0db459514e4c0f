// Every block of a cluster contributes one value, and every block receives them all.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ok {

// It lives in shared memory. Each message signals the receiver's mbarrier by itself, so unlike a
// cluster barrier it needs no fence over global memory. With kRepeats it serves many rounds.
template <class T, int kBlocks, bool kRepeats = false>
struct ClusterAllGather {
  static_assert(sizeof(T) % 4 == 0, "a message is made of whole words");
  static constexpr int kWords = sizeof(T) / 4;
  Mbarrier complete, released;
  T from[kBlocks];

  // Every thread calls this first of all.
  OK_INLINE void prepare() {
    if (threadIdx.x == 0) {
      complete.init(1);
      complete.arrive_and_expect(sizeof(from));
      if (kRepeats) released.init(kBlocks);
      fence_mbarrier_init();
    }
    cluster_arrive();
  }

  // Every thread calls this with its block's value. On return, `from` holds all blocks' values.
  OK_INLINE void exchange(T value, u32 own_rank, u32 round = 0) {
    if (round == 0) cluster_wait();  // Every block has prepared its mbarriers.
    if (threadIdx.x < kBlocks) {
      if (round > 0) released.wait((round - 1) % 2);
      auto words = bit_cast<Array<u32, kWords>>(value);
      u32 slot = cluster_address(&from[own_rank], threadIdx.x);
      u32 barrier = cluster_address(&complete, threadIdx.x);
#pragma unroll
      for (int w = 0; w < kWords; ++w) store_async(slot + 4 * w, words[w], barrier);
    }
    complete.wait(round % 2);
    if (kRepeats && threadIdx.x == 0) complete.arrive_and_expect(sizeof(from));
  }

  // If another round follows, every thread calls this once the whole block has read `from`.
  OK_INLINE void release() {
    if (threadIdx.x < kBlocks) released.arrive_in_block(threadIdx.x);
  }
};

}  // namespace ok
