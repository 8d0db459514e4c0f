// Any row length on any card, in two launches: blocks summarise parts of a row, and then each
// merges those summaries and maps its own part.
//
// The row is read twice, but by the whole device. So this is also the fastest way through a few
// rows that would otherwise leave most multiprocessors idle: their second read hits the L2 cache.
#include "held.cuh"
#include "overlap.cuh"

namespace ok {

// A row's gridDim.y blocks take turns over its pieces of kThreads * kCount vectors.
template <int kThreads, int kWidth, int kCount, bool kRagged, class Rows>
__global__ void __launch_bounds__(kThreads)
    softmax_split_summarize(Rows rows, typename RuleFor<Rows>::Summary* parts) {
  using Rule = RuleFor<Rows>;
  using Index = typename Rows::Index;
  constexpr Index kPiece = kThreads * kCount;

  let_next_kernel_start();
  auto summary = Rule::empty();
  for (Index first = blockIdx.y * kPiece; first * i64(kWidth) < rows.length;
       first += gridDim.y * kPiece) {
    Share<Rows, kThreads, kWidth, kCount, kRagged> share(rows, blockIdx.x, first + threadIdx.x);
    summary = merge_two<Rule>(summary, share.summarize());
  }
  summary = group_reduce<kThreads, Rule>(summary);
  if (threadIdx.x == 0) parts[i64(blockIdx.x) * gridDim.y + blockIdx.y] = summary;
}

template <int kThreads, int kWidth, int kCount, bool kRagged, class Rows>
__global__ void __launch_bounds__(kThreads)
    softmax_split_finish(Rows rows, const typename RuleFor<Rows>::Summary* parts) {
  using Rule = RuleFor<Rows>;
  using Index = typename Rows::Index;
  using Piece = Share<Rows, kThreads, kWidth, kCount, kRagged>;
  constexpr Index kPiece = kThreads * kCount;

  Index first = blockIdx.y * kPiece;
  Piece share(rows, blockIdx.x, first + threadIdx.x);  // in flight while the summaries merge
  wait_for_earlier_kernel();
  auto summary = Rule::empty();
  for (u32 part = threadIdx.x; part < gridDim.y; part += kThreads) {
    summary = merge_two<Rule>(summary, parts[i64(blockIdx.x) * gridDim.y + part]);
  }
  summary = group_reduce<kThreads, Rule>(summary);
  share.finish(summary);
  while ((first += gridDim.y * kPiece) * i64(kWidth) < rows.length) {
    Piece(rows, blockIdx.x, first + threadIdx.x).finish(summary);
  }
}

}  // namespace ok
