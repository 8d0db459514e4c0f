// Thread-block clusters (sm_90 and later): blocks that run together, and can reach each other's
// shared memory.
#pragma once
#include "numeric.h"

namespace ok {

OK_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns the address of the same shared variable in the cluster's block `rank`.
OK_INLINE u32 cluster_address(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// The two halves of a barrier over the whole cluster. It orders no memory accesses by itself.
OK_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
OK_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The whole barrier, which does order them. Threads that have ended count as arrived.
OK_INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Stores four floats in any block of the cluster.
OK_INLINE void store_in_cluster(u32 address, const float (&four)[4]) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
               : "memory");
}

// Stores a word in another block, and reports its 4 bytes to an mbarrier there.
OK_INLINE void store_async(u32 address, u32 word, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               :
               : "r"(address), "r"(word), "r"(barrier)
               : "memory");
}

}  // namespace ok
