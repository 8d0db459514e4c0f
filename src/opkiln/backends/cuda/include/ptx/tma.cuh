// The Tensor Memory Accelerator (TMA) copies between global and shared memory in the background.
// One thread starts a copy. A load reports its bytes to an mbarrier, and a store joins a group that
// the same thread can wait for.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ok {

// Ordinary stores to shared memory need this fence before TMA or wgmma may read them.
OK_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The driver's description of a three-dimensional tensor, for copies of one box at a time.
struct alignas(64) TensorMap {
  u64 opaque[16];

  OK_INLINE void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }

  // What lies outside the tensor arrives as zeros. With kCluster > 1 the load is a multicast, and
  // every block of the cluster gets the box.
  template <int kCluster = 1>
  OK_INLINE void load(void* to, Mbarrier& full, int x, int y, int z) const {
    if constexpr (kCluster == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4}], [%5];"
          :
          : "r"(shared_address(to)), "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&full))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
          :
          : "r"(shared_address(to)), "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&full)),
            "h"(u16((1 << kCluster) - 1))
          : "memory");
    }
  }

  // What would land outside the tensor is dropped, but only in whole units of 16 bytes.
  OK_INLINE void store(const void* from, int x, int y, int z) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
        "cp.async.bulk.commit_group;"
        :
        : "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(from))
        : "memory");
  }

  // Is like `store`, but adds to what is there. The L2 cache does the arithmetic.
  OK_INLINE void add(const void* from, int x, int y, int z) const {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
        "cp.async.bulk.commit_group;"
        :
        : "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(from))
        : "memory");
  }
};

// Is true in one lane of a whole warp. Behind this test the assembler knows that a thread is alone,
// and keeps the arguments of TMA in the uniform registers where the instruction wants them.
OK_INLINE bool elect_one() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected;
}

// Loads a plain run of bytes, which must start and end on 16.
OK_INLINE void bulk_load(void* to, Mbarrier& full, const void* from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&full))
      : "memory");
}

// Adds a run of floats in shared memory to global memory, atomically for each float.
OK_INLINE void bulk_add(float* to, const void* from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;"
      :
      : "l"(to), "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

// Does the same for four floats in registers, without TMA.
OK_INLINE void atomic_add_four(void* to, const float (&four)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
               : "memory");
}

// Waits until at most kPending of this thread's stores still read shared memory.
template <int kPending> OK_INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace ok
