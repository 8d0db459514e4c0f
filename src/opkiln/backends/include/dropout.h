// Dropout with no stored mask. Whether an element is kept is a function of the call's seed and the
// element's place, so the backward pass draws the same bits again.
//
// The function is Philox-2x32, which turns a 64-bit counter into 64 random bits. Those serve four
// elements. In a row they are neighbours. In attention they are the queries q and q + 8 with the
// keys k and k + 8, since tensor cores give all four to the same thread, in S and in its transpose.
// ops/attention/reference.py has the same function.
#pragma once
#include "numeric.h"

namespace ok {

OK_INLINE Array<u32, 2> philox(u32 low, u32 high) {
#pragma unroll
  for (u32 round = 0; round < 7; ++round) {
    u64 product = u64(low) * 0xd256d193;
    low = u32(product >> 32) ^ high ^ round * 0x9e3779b9;
    high = u32(product);
  }
  return {low, high};
}

struct Dropout {
  Array<u32, 2> origin;  // Each head or row counts from a random place of its own.
  u32 threshold;         // the rate, in its upper 16 bits

  static OK_INLINE Dropout of(u64 seed, u64 head, u32 threshold) {
    return {philox(u32(seed + head), u32((seed + head) >> 32)), threshold};
  }

  // Takes the first query and the first key of a set of four.
  OK_INLINE Array<u32, 2> draw(u32 query, u32 key) const {
    return philox(origin[0] + query, origin[1] + key);
  }

  // The halves are 1 for the second query, and for the second key.
  OK_INLINE bool keeps(Array<u32, 2> bits, int query_half, int key_half) const {
    u32 word = query_half ? bits[1] : bits[0];
    return (key_half ? word : word << 16) >= threshold;
  }

  OK_INLINE bool keeps(int query, int key) const {
    return keeps(draw(query & ~8, key & ~8), query & 8, key & 8);
  }

  // Takes the column `first + offset` of a row. Where `first` is a multiple of four and `offset` is
  // a constant, the compiler sees that four neighbours make the same draw, and makes it once.
  OK_INLINE bool keeps_in_row(u32 first, u32 offset) const {
    u32 rest = first % 4 + offset;
    return keeps(draw(first / 4 + rest / 4, 0), rest & 2, rest & 1);
  }
};

}  // namespace ok
