// Softmax along a dimension that is not the fastest in memory, so that rows lie side by side.
//
// A vector now holds one element of each of kWidth rows. kAcross threads take neighbouring
// vectors, which coalesces, and the rest of the block shares out the length in chunks. The map
// starts from the last chunk, which is still in registers: a short row is read only once.
#include "rows/fragment.cuh"

namespace ok {

// With too few rows to fill the device, gridDim.y blocks share them, in two launches.
enum class Phase { kWhole, kSummarize, kFinish };

template <Phase kPhase, int kThreads, int kAcross, int kWidth, int kCount, class Rule, class Rows>
__global__ void __launch_bounds__(kThreads)
    softmax_columns(Rows rows, Rule rule, typename Rule::Summary* parts) {
  using Summary = typename Rule::Summary;
  using Index = typename Rows::Index;
  constexpr int kDown = kThreads / kAcross, kChunk = kDown * kCount, kRows = kAcross * kWidth;

  int across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
  Index position = Index(blockIdx.x) * kAcross + across;
  bool exists = position < rows.space.count;
  auto row = rows[exists ? position : 0];

  InputVectors<kWidth, typename Rows::Outputs, typename Rows::Inputs> held[kCount];
  auto element = [&](Index chunk, int k) { return chunk * kChunk + k * kDown + down; };
  auto inside = [&](Index chunk, int k) { return exists && element(chunk, k) < rows.length; };
  auto locate = [&](Index chunk, int k) {
    return [&row, i = element(chunk, k)](auto tensor, int) { return row.at(tensor, i); };
  };
  auto load = [&](Index chunk) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (inside(chunk, k)) held[k].load(locate(chunk, k));
    }
  };
  auto part = [&](u32 y, int r) -> Summary& {
    return parts[(i64(blockIdx.x) * gridDim.y + y) * kRows + r];
  };
  Index chunks = ceil_div<Index>(rows.length, kChunk),
        per_block = ceil_div<Index>(chunks, gridDim.y);
  Index first = blockIdx.y * per_block, last = smaller(first + per_block, chunks) - 1;

  // Summarize this thread's part of each of its rows.
  Summary own[kWidth];
#pragma unroll
  for (Summary& summary : own) summary = Rule::empty();
  if constexpr (kPhase == Phase::kFinish) {
    load(last);
    for (u32 y = down; y < gridDim.y; y += kDown) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        own[i] = merge_two<Rule>(own[i], part(y, i * kAcross + across));
    }
  } else {
    for (Index chunk = first; chunk <= last; ++chunk) {
      load(chunk);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        auto each = [&, i](auto g) {
#pragma unroll
          for (int k = 0; k < kCount; ++k) {
            if (inside(chunk, k)) held[k].visit(g, i, Column<Index>{element(chunk, k), 0});
          }
        };
        auto elements = part_of_row<Index>(typename Rows::Inputs{}, kCount, each);
        own[i] = merge_two<Rule>(own[i], rule.summarize(elements, row));
      }
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) held[k].keep_packed();
  }

  // Merge the summaries of the threads that share a row.
  if constexpr (kDown > 1 || kPhase == Phase::kSummarize) {
    __shared__ Summary shared[kDown][kRows];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) shared[down][i * kAcross + across] = own[i];
    __syncthreads();
    for (int r = threadIdx.x; r < kRows; r += kThreads) {
      shared[0][r] = merge_each<Rule, kDown>([&](int d) { return shared[d][r]; });
      if constexpr (kPhase == Phase::kSummarize) part(blockIdx.y, r) = shared[0][r];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) own[i] = shared[0][i * kAcross + across];
  }

  // Map the chunks, last one first.
  if constexpr (kPhase != Phase::kSummarize) {
    auto map = [&](int i, auto&&... elements) { rule.map(own[i], row)(elements...); };
    for (Index chunk = last; chunk >= first; --chunk) {
      if (chunk != last) load(chunk);
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (inside(chunk, k)) held[k].store(locate(chunk, k), map);
      }
    }
  }
}

}  // namespace ok
