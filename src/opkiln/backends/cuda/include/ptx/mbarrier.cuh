// An mbarrier lives in shared memory, and counts both arrivals of threads and bytes of copies. Its
// phase flips when everything that it expects has come.
#pragma once
#include "ptx/cluster.cuh"

namespace ok {

struct Mbarrier {
  u64 state;

  OK_INLINE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  OK_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in the cluster's block `rank`.
  OK_INLINE void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
                 :
                 : "r"(cluster_address(this, rank))
                 : "memory");
  }

  // Arrives, and makes the phase wait for so many bytes as well.
  OK_INLINE void arrive_and_expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.async copies so far have landed.
  OK_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Waits for the end of the phase with this parity. A fresh barrier counts phase 1 as ended.
  OK_INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }"
        :
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
  }
};

// Call this after `init`, and before the barrier that lets other threads use the mbarriers.
OK_INLINE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace ok
