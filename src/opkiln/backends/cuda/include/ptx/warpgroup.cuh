// What warp specialization needs: barriers for part of a block, and registers that change hands.
// A warpgroup is four neighbouring warps.
#pragma once
#include "numeric.h"

namespace ok {

// The block's named barriers 1 to 15. Each opens once kThreads have arrived, waiting or not.
template <int kThreads> OK_INLINE void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}
template <int kThreads> OK_INLINE void named_barrier_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// A producer warpgroup needs few registers, and hands the rest to the consumers.
template <int kEach> OK_INLINE void decrease_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kEach));
}
template <int kEach> OK_INLINE void increase_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kEach));
}

}  // namespace ok
