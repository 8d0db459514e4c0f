// Thread-block clusters (sm_90 and later): blocks that run together and write to each other's
// shared memory.
#pragma once
#include "numeric.h"

namespace ok {

OK_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The address of the same shared variable in another block of the cluster.
OK_INLINE u32 in_block(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Every block of a cluster posts one value, and every block receives them all. Lives in shared
// memory and serves once. A message signals the receiver's barrier by itself, so unlike a cluster
// barrier it needs no fence over global memory.
template <class T, int kBlocks>
struct Mailbox {
  static constexpr int kWords = sizeof(T) / 4;
  u64 barrier;
  T from[kBlocks];

  // Call this first thing, from every thread.
  OK_INLINE void open() {
    if (threadIdx.x == 0) {
      u32 at = shared_address(&barrier);
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(at) : "memory");
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at),
                   "n"(kBlocks * kWords * 4)
                   : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // Every thread calls this with its block's value. On return `from` is complete.
  OK_INLINE void exchange(T value, u32 own_rank) {
    asm volatile("barrier.cluster.wait;" ::: "memory");  // every mailbox is open
    if (threadIdx.x < kBlocks) {
      auto words = bit_cast<Array<u32, kWords>>(value);
      u32 slot = in_block(&from[own_rank], threadIdx.x), signal = in_block(&barrier, threadIdx.x);
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                slot + 4 * w),
            "r"(words[w]), "r"(signal)
            : "memory");
      }
    }
    for (u32 done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(&barrier))
          : "memory");
    }
  }
};

}  // namespace ok
