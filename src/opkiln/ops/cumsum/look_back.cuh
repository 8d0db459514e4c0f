// How a tile learns the total of the tiles before it, while all of them are running.
//
// The usual look-back adds up whichever totals and prefixes happen to be ready, so its rounding
// changes from run to run. Here the totals form a tree of radix 32: a tile posts its own, the last
// of 32 tiles also posts theirs together, and so on up. A prefix is then at most 31 entries of each
// level, always the same ones, and no tile waits on a chain longer than the tree is deep.
#pragma once
#include "collective.cuh"

namespace ok {

// Each word carries half a value at most, beside its own ready flag, so no fence is needed.
template <class Value>
struct Post {
  static constexpr int kWords = sizeof(Value) / 4;
  u64 words[kWords];  // zero until posted

  OK_INLINE void write(Value value) {
    auto halves = bit_cast<Array<u32, kWords>>(value);
#pragma unroll
    for (int w = 0; w < kWords; ++w) atomicExch(&words[w], u64(1) << 32 | halves[w]);
  }

  OK_INLINE bool read(Value& value) const {
    Array<u32, kWords> halves;
    bool ready = true;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      u64 word = *const_cast<const volatile u64*>(&words[w]);
      halves[w] = u32(word);
      ready &= word >> 32;
    }
    value = bit_cast<Value>(halves);
    return ready;
  }
};

// One whole warp calls this. `posts` holds a row's levels one after another, the tiles' first.
template <int kLevels, class Value>
OK_INLINE Value look_back(Post<Value>* posts, u32 tile, u32 tiles, Value total) {
  u32 lane = threadIdx.x % kWarp;
  if (lane == 0) posts[tile].write(total);

  // Ask for every level at once; all but the nearest entries are ready already.
  Post<Value>* levels[kLevels + 1] = {posts};
  Value entries[kLevels];
  bool ready[kLevels];
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    u32 own = tile >> 5 * level;
    entries[level] = 0;
    ready[level] =
        lane >= own % kWarp || levels[level][own / kWarp * kWarp + lane].read(entries[level]);
    levels[level + 1] = levels[level] + (tiles >> 5 * level);
  }

  Value before = 0;
  bool completes = true;  // whether this tile is the last one under its entry of the next level
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    u32 own = tile >> 5 * level;
    while (!ready[level])
      ready[level] = levels[level][own / kWarp * kWarp + lane].read(entries[level]);
    before += Combining<Plus>::across<kWarp>(entries[level]);
    completes &= own % kWarp == kWarp - 1;
    if (level + 1 < kLevels && completes && lane == 0)
      levels[level + 1][own / kWarp].write(before + total);
  }
  return before;
}

}  // namespace ok
