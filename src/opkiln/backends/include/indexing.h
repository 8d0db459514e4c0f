// From a flat position to offsets in strided tensors. indexing.py builds these structs.
//
// Index is i32 where every position and offset of a call fits in it, else i64.
#pragma once
#include "numeric.h"

namespace ok {

// Division by a number known at launch, as a multiplication and a shift. For n >= 0.
template <class Index>
struct Divisor {
  using Unsigned = If<sizeof(Index) == 4, u32, u64>;
  Index value;
  Unsigned magic, shift;

  OK_INLINE Index divide(Index n) const {
#if OK_PTX
    Unsigned high = sizeof(Index) == 4 ? __umulhi(n, magic) : __umul64hi(n, magic);
#else
    Unsigned high = (unsigned __int128)Unsigned(n) * magic >> 8 * sizeof(Index);
#endif
    return (high + Unsigned(n)) >> shift;
  }
};

// A box of kRank dimensions, fastest first, and the strides of kTensors tensors through it.
template <class IndexType, int kRank, int kTensors>
struct Space {
  using Index = IndexType;
  using Offsets = Array<Index, kTensors>;
  static constexpr int kDimensions = kRank;

  Index count;
  Divisor<Index> sizes[kRank];
  Index strides[kRank][kTensors];

  OK_INLINE Offsets offsets(Index position) const {
    Offsets result = {};
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) {
      Index rest = dim + 1 < kRank ? sizes[dim].divide(position) : 0;
      Index coordinate = position - rest * sizes[dim].value;
#pragma unroll
      for (int t = 0; t < kTensors; ++t) result[t] += coordinate * strides[dim][t];
      position = rest;
    }
    return result;
  }

  // Returns one tensor's offset alone.
  OK_INLINE Index offset(Index position, int tensor) const {
    Index result = 0;
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) {
      Index rest = dim + 1 < kRank ? sizes[dim].divide(position) : 0;
      result += (position - rest * sizes[dim].value) * strides[dim][tensor];
      position = rest;
    }
    return result;
  }
};

}  // namespace ok
