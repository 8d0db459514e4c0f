// Waiting for a core's own pipes, and for other cores.
#pragma once
#include "kernel.h"

OKSIM_INLINE void __sync() { oksim::wait_for(7); }
OKSIM_INLINE void __sync_io() { oksim::wait_for(1 << oksim::kIo); }
OKSIM_INLINE void __sync_move() { oksim::wait_for(1 << oksim::kMove); }
OKSIM_INLINE void __sync_compute() { oksim::wait_for(1 << oksim::kCompute); }

// The last three flags choose the pipes that wait. Here all of them do.
OKSIM_INLINE void __sync_io_move_compute(bool io = true, bool move = true, bool compute = true,
                                         bool = true, bool = true, bool = true) {
  oksim::wait_for(io << oksim::kIo | move << oksim::kMove | compute << oksim::kCompute);
}

#define OKSIM_BARRIER(name, cores, memory_cores, whole_union) \
  OKSIM_INLINE void name() { oksim::barrier(#name, cores, memory_cores, whole_union); }
OKSIM_BARRIER(__sync_cluster, true, true, false)
OKSIM_BARRIER(__sync_all_ipu_within_cluster, true, false, false)
OKSIM_BARRIER(__sync_all_ipu, true, false, true)
OKSIM_BARRIER(__sync_all_mpu, false, true, true)
OKSIM_BARRIER(__sync_all, true, true, true)
