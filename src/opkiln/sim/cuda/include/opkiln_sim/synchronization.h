// Barriers, fences and warp operations.
#pragma once
#include "bits.h"
#include "kernel.h"

namespace oksim {

inline unsigned thread_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
inline int lane() { return thread_rank() % 32; }

// Eight bytes at a time, so that a struct can travel too.
template <class Value>
OKSIM_INLINE Value shuffle_from(unsigned mask, Value value, int source_lane) {
  unsigned long long pieces[(sizeof value + 7) / 8] = {};
  __builtin_memcpy(pieces, &value, sizeof value);
  for (auto& piece : pieces) piece = shuffle(mask, piece, source_lane);
  __builtin_memcpy(static_cast<void*>(&value), pieces, sizeof value);
  return value;
}

}  // namespace oksim

OKSIM_INLINE void __syncthreads(int line = __builtin_LINE()) { oksim::barrier(false, line); }
OKSIM_INLINE int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return oksim::barrier(vote, line);
}
OKSIM_INLINE int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return oksim::barrier(vote, line) != 0;
}
OKSIM_INLINE int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return oksim::barrier(!vote, line) == 0;
}
OKSIM_INLINE void __threadfence_block() { oksim::fence(false); }
OKSIM_INLINE void __threadfence() { oksim::fence(true); }
OKSIM_INLINE void __threadfence_system() { oksim::fence(true); }
OKSIM_INLINE void __nanosleep(unsigned) { oksim::sleep(); }
[[noreturn]] OKSIM_INLINE void __trap() { oksim::ptx::trap("trap"); }

OKSIM_INLINE void __barrier_sync(unsigned barrier) { oksim::ptx::bar("barrier.sync", barrier); }
OKSIM_INLINE void __barrier_sync_count(unsigned barrier, unsigned threads) {
  oksim::ptx::bar("barrier.sync", barrier, threads);
}
OKSIM_INLINE void __cluster_barrier_arrive() {
  oksim::ptx::barrier_cluster("barrier.cluster.arrive");
}
OKSIM_INLINE void __cluster_barrier_arrive_relaxed() {
  oksim::ptx::barrier_cluster("barrier.cluster.arrive.relaxed");
}
OKSIM_INLINE void __cluster_barrier_wait() { oksim::ptx::barrier_cluster("barrier.cluster.wait"); }
OKSIM_INLINE void __threadfence_cluster() { oksim::fence(true); }
// Launches never overlap here, so a dependent launch has nothing to wait for.
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}

OKSIM_INLINE void __syncwarp(unsigned mask = ~0u) { oksim::sync_warp(mask); }
OKSIM_INLINE unsigned __activemask() { return oksim::active_lanes(); }
OKSIM_INLINE unsigned __ballot_sync(unsigned mask, int vote) { return oksim::ballot(mask, vote); }
OKSIM_INLINE int __any_sync(unsigned mask, int vote) { return oksim::ballot(mask, vote) != 0; }
OKSIM_INLINE int __all_sync(unsigned mask, int vote) { return oksim::ballot(mask, !vote) == 0; }
OKSIM_INLINE int __uni_sync(unsigned mask, int vote) {
  return __all_sync(mask, vote) | __all_sync(mask, !vote);
}

// `width` cuts the warp into segments. A lane whose source lies outside its own keeps its value.
template <class Value>
OKSIM_INLINE Value __shfl_sync(unsigned mask, Value value, int source, int width = 32) {
  return oksim::shuffle_from(mask, value, (oksim::lane() & -width) | (source & (width - 1)));
}
template <class Value>
OKSIM_INLINE Value __shfl_up_sync(unsigned mask, Value value, unsigned delta, int width = 32) {
  int lane = oksim::lane(), source = lane - int(delta % 32);
  return oksim::shuffle_from(mask, value, source < (lane & -width) ? lane : source);
}
template <class Value>
OKSIM_INLINE Value __shfl_down_sync(unsigned mask, Value value, unsigned delta, int width = 32) {
  int lane = oksim::lane(), source = lane + int(delta % 32);
  return oksim::shuffle_from(mask, value, source > (lane | (width - 1)) ? lane : source);
}
template <class Value>
OKSIM_INLINE Value __shfl_xor_sync(unsigned mask, Value value, int flipped, int width = 32) {
  int lane = oksim::lane(), source = lane ^ (flipped & 31);
  return oksim::shuffle_from(mask, value, source > (lane | (width - 1)) ? lane : source);
}

template <class Value>
OKSIM_INLINE unsigned __match_any_sync(unsigned mask, Value value) {
  return oksim::match(mask, oksim::same_bits<unsigned long long>(value));
}
template <class Value>
OKSIM_INLINE unsigned __match_all_sync(unsigned mask, Value value, int* all_equal) {
  *all_equal = __match_any_sync(mask, value) == __ballot_sync(mask, 1);
  return *all_equal ? mask : 0;
}

#define OKSIM_REDUCE(name, Integer, how)                                      \
  OKSIM_INLINE Integer __reduce_##name##_sync(unsigned mask, Integer value) { \
    return oksim::reduce(mask, value, oksim::Reduction::how);                 \
  }
OKSIM_REDUCE(add, int, kAdd)
OKSIM_REDUCE(min, int, kMin)
OKSIM_REDUCE(max, int, kMax)
OKSIM_REDUCE(add, unsigned, kAdd)
OKSIM_REDUCE(min, unsigned, kMin)
OKSIM_REDUCE(max, unsigned, kMax)
OKSIM_REDUCE(and, unsigned, kAnd)
OKSIM_REDUCE(or, unsigned, kOr)
OKSIM_REDUCE(xor, unsigned, kXor)
