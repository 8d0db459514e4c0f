// For a rule that only summarizes, a row need not be held: it streams through one block's
// registers, a piece at a time. So a row of any length is read once, on any card.
#pragma once
#include "rows/fragment.cuh"

namespace ok {

// Gives every thread the summary of this block's part of row blockIdx.x. The row's gridDim.y
// blocks take turns over its pieces of kThreads * kCount vectors.
template <int kThreads, int kWidth, int kCount, bool kRagged, class Rule, class Rows>
OK_INLINE auto summarize_pieces(const Rows& rows, const Rule& rule) {
  using Index = typename Rows::Index;
  constexpr Index kPiece = kThreads * kCount;

  auto summary = Rule::empty();
  for (Index first = blockIdx.y * kPiece; first * i64(kWidth) < rows.length;
       first += gridDim.y * kPiece) {
    RowFragment<Rule, Rows, kThreads, kWidth, kCount, kRagged> own(rule, rows, blockIdx.x,
                                                                   first + threadIdx.x);
    if (rule.skips(own.row)) break;
    own.load();
    summary = merge_two<Rule>(summary, own.summarize());
  }
  return group_reduce<kThreads, Merging<Rule>>(summary);
}

template <int kThreads, int kWidth, int kCount, bool kRagged, class Rule, class Rows>
__global__ void __launch_bounds__(kThreads) rows_streamed(Rows rows, Rule rule) {
  auto summary = summarize_pieces<kThreads, kWidth, kCount, kRagged>(rows, rule);
  if (threadIdx.x == 0) rule.conclude(summary, RowValues<Rows>(rows, rows[blockIdx.x]));
}

}  // namespace ok
