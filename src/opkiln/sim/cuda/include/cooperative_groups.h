// Cooperative groups: the block, tiles of a warp, and the lanes that are active. With reduce and
// scan.
#pragma once
#include "opkiln_sim/device.h"

namespace cooperative_groups {

// The whole block, or some lanes of one warp.
class thread_group {
 public:
  explicit thread_group(unsigned lanes) : lanes_(lanes) {}
  OKSIM_INLINE void sync(int line = __builtin_LINE()) const {
    lanes_ ? __syncwarp(lanes_) : __syncthreads(line);
  }
  unsigned thread_rank() const {
    return lanes_ ? __popc(lanes_ & ((1u << oksim::lane()) - 1)) : oksim::thread_rank();
  }
  unsigned num_threads() const {
    return lanes_ ? __popc(lanes_) : blockDim.x * blockDim.y * blockDim.z;
  }
  unsigned size() const { return num_threads(); }

 protected:
  unsigned lanes_;
};

struct thread_block : thread_group {
  thread_block() : thread_group(0) {}
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};

class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(unsigned lanes, unsigned meta_rank = 0, unsigned meta_size = 1)
      : thread_group(lanes), meta_rank_(meta_rank), meta_size_(meta_size) {}
  unsigned meta_group_rank() const { return meta_rank_; }
  unsigned meta_group_size() const { return meta_size_; }

  template <class Value> OKSIM_INLINE Value shfl(Value value, unsigned rank) const {
    return from(value, rank % size());
  }
  template <class Value> OKSIM_INLINE Value shfl_up(Value value, unsigned delta) const {
    return from(value, thread_rank() - delta);
  }
  template <class Value> OKSIM_INLINE Value shfl_down(Value value, unsigned delta) const {
    return from(value, thread_rank() + delta);
  }
  template <class Value> OKSIM_INLINE Value shfl_xor(Value value, unsigned flipped) const {
    return from(value, thread_rank() ^ flipped);
  }
  template <class Value> OKSIM_INLINE unsigned match_any(Value value) const {
    return by_rank(__match_any_sync(lanes_, value));
  }
  OKSIM_INLINE int any(int vote) const { return __any_sync(lanes_, vote); }
  OKSIM_INLINE int all(int vote) const { return __all_sync(lanes_, vote); }
  OKSIM_INLINE unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes_, vote)); }

 private:
  unsigned meta_rank_, meta_size_;

  template <class Value>
  OKSIM_INLINE Value from(Value value, unsigned rank) const {
    unsigned rest = lanes_;
    for (unsigned skip = rank < size() ? rank : thread_rank(); skip; --skip) rest &= rest - 1;
    return oksim::shuffle_from(lanes_, value, __ffs(rest) - 1);
  }

  unsigned by_rank(unsigned by_lane) const {
    unsigned result = 0;
    for (unsigned rest = lanes_, rank = 0; rest; rest &= rest - 1, ++rank)
      result |= unsigned((by_lane & rest & -rest) != 0) << rank;
    return result;
  }
};

// The tile of `size` lanes that this thread is in.
inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  if (size == 0 || size > 32 || size & (size - 1)) __trap();
  return coalesced_group(~0u >> (32 - size) << (oksim::lane() & -size), parent.thread_rank() / size,
                         (parent.size() + size - 1) / size);
}

template <unsigned kSize, class Parent = void>
struct thread_block_tile : coalesced_group {
  static_assert(kSize && kSize <= 32 && !(kSize & (kSize - 1)),
                "the simulator models tiles of 1, 2, 4, 8, 16 or 32 threads");
  thread_block_tile(const coalesced_group& tile) : coalesced_group(tile) {}
  static constexpr unsigned num_threads() { return kSize; }
  static constexpr unsigned size() { return kSize; }
};

struct grid_group {
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z);
  }
  static unsigned long long num_threads() { return num_blocks() * thread_block().size(); }
  static unsigned long long size() { return num_threads(); }
  static unsigned long long thread_rank() {
    return block_rank() * thread_block().size() + oksim::thread_rank();
  }
  template <bool kModelled = false>
  static void sync() {
    static_assert(kModelled, "the simulator does not model grid_group::sync; launch twice instead");
  }
};

inline grid_group this_grid() { return {}; }
inline thread_block this_thread_block() { return {}; }
OKSIM_INLINE coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }
template <unsigned kSize> thread_block_tile<kSize> tiled_partition(const thread_group& parent) {
  return tiled_partition(parent, kSize);
}
inline thread_block_tile<1> this_thread() { return tiled_partition<1>(this_thread_block()); }
OKSIM_INLINE void sync(const thread_group& group, int line = __builtin_LINE()) { group.sync(line); }

#define OKSIM_FUNCTOR(name, ...)                                     \
  template <class Value> struct name {                               \
    Value operator()(Value a, Value b) const { return __VA_ARGS__; } \
  };
OKSIM_FUNCTOR(plus, a + b)
OKSIM_FUNCTOR(less, b < a ? b : a)
OKSIM_FUNCTOR(greater, a < b ? b : a)
OKSIM_FUNCTOR(bit_and, a& b)
OKSIM_FUNCTOR(bit_or, a | b)
OKSIM_FUNCTOR(bit_xor, a ^ b)

template <class Value, class Combine = plus<Value>>
OKSIM_INLINE Value inclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
  for (unsigned step = 1; step < group.size(); step *= 2) {
    Value before = group.shfl_up(value, step);
    if (group.thread_rank() >= step) value = combine(before, value);
  }
  return value;
}

template <class Value, class Combine = plus<Value>>
OKSIM_INLINE Value exclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
  Value before = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? before : Value{};
}

template <class Value, class Combine>
OKSIM_INLINE Value reduce(const coalesced_group& group, Value value, Combine combine) {
  return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

}  // namespace cooperative_groups
