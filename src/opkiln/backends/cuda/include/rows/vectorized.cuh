// For a rule that only maps, the pieces of a row are independent, as in a pointwise kernel.
//
// kLanes threads take each piece, and blocks go through memory in order. Unlike the pointwise
// kernel, this keeps its 16-byte accesses where the rows have an odd length.
#pragma once
#include "rows/fragment.cuh"

namespace ok {

template <int kThreads, int kLanes, int kWidth, int kCount, bool kRagged, class Rule, class Rows,
          class Index = typename Rows::Index>
__global__ void __launch_bounds__(kThreads)
    rows_vectorized(Rows rows, Rule rule, Divisor<Index> pieces_of_row) {
  Index piece = Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  Index position = pieces_of_row.divide(piece);
  Index first = (piece - position * pieces_of_row.value) * (kLanes * kCount) + threadIdx.x % kLanes;
  RowFragment<Rule, Rows, kLanes, kWidth, kCount, kRagged> own(rule, rows, position, first);
  if (rule.is_done(own.row)) return;
  own.load();
  own.finish(Nothing{});
}

}  // namespace ok
