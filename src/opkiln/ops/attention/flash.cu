// FlashAttention. A block keeps a tile of queries, and keys and values pass by it once.
//
// Values arrive while the scores are computed, and the next keys while the values are blended.
#include "overlap.cuh"
#include "weights.cuh"

namespace ok {

// With few queries, blocks share the keys out along the grid's y, and each leaves one of these for
// every query.
template <int kHead>
struct alignas(8) Partial {
  float top, sum, row[kHead];
};

template <bool kShares, class C, class P>
__global__ void __launch_bounds__(C::kThreads)
    attention_flash(P p, Partial<P::kHead>* partials, int keys_of_share) {
  struct Shared {
    TileOf<C, C::kHeight, P> q;
    TileOf<C, C::kStep, P> k, v;
  };
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);

  // Under a causal mask the last queries have the most work, so they start first.
  u32 tiles = ceil_div(p.queries, C::kHeight), number = blockIdx.x / tiles;
  int first = (tiles - 1 - blockIdx.x % tiles) * C::kHeight, own = threadIdx.x / kWarp * C::kRows;
  int begin = kShares ? blockIdx.y * keys_of_share : 0, end = p.keys_seen(first + C::kHeight - 1);
  if (kShares) end = begin + smaller(end - begin, keys_of_share);
  auto h = p.head(number);
  if (kShares) let_next_kernel_start();

  Sums<C::kRows, P::kHead> result;
  RunningSoftmax<C::kRows> softmax;

  if (begin < end) {
    shared.q.template fetch<C>(h.q, first, p.queries, p.depth);
    shared.k.template fetch<C>(h.k, begin, end, p.depth);
    wait_for<C, 1>(shared.q);
  }
  // A lone warp's barriers cost nothing, so it refills each tile at once and has both on their way.
  constexpr bool kIsAlone = C::kThreads == kWarp;
  for (int key = begin; key < end; key += C::kStep) {
    kIsAlone ? __syncwarp() : wait_for<C>(shared.k);
    shared.v.template fetch<C>(h.v, key, end, p.width);
    if (kIsAlone) wait_for<C, 1>(shared.k);
    Sums<C::kRows, C::kStep> s;
    C::Engine::compare(s, shared.q, own, shared.k);
    bool is_last = key + C::kStep >= end;
    kIsAlone && !is_last ? __syncwarp() : wait_for<C>(shared.v);
    if (!is_last) shared.k.template fetch<C>(h.k, key + C::kStep, end, p.depth);

    s.each([&](float& x, int r, int c) {
      x = scored(p, h, x, first + own + s.row(r), key + s.column(c));
    });
    if (key + C::kStep > p.keys_seen(first)) hide_unseen(p, s, first + own, key);
    softmax.weigh(p, s);
    softmax.rescale(result);
    if (kIsAlone && !is_last) wait_for<C, 1>(shared.v);
    C::Engine::blend(result, s, shared.v);
  }

  if constexpr (kShares) {
    Partial<P::kHead>* share = partials + (i64(number) * gridDim.y + blockIdx.y) * p.queries;
#pragma unroll
    for (int r = 0; r < result.kOwnRows; ++r) {
      int query = first + own + result.row(r);
      float total = softmax.total(r);
      if (query < p.queries && threadIdx.x % 4 == 0)
        share[query].top = softmax.top_score(p, r), share[query].sum = total;
    }
    Matrix<float> rows = {share->row, P::kHead + 2, 1};
    result.template store<true>(rows, first + own, p.queries, P::kHead);
  } else {
    softmax.conclude(p, h, first + own, result);
    result.template store<C::kAligned>(h.out, first + own, p.queries, p.width);
  }
}

// A block for each query, with a thread for each element of its result and each of kSlices slices
// of the shares: there may be a hundred, and one thread would wait for them in turn.
template <int kSlices, class P>
__global__ void attention_merge(P p, const Partial<P::kHead>* partials, int shares) {
  __shared__ float sums[kSlices], results[kSlices][P::kHead];
  int query = blockIdx.x % p.queries, column = threadIdx.x, slice = threadIdx.y;
  partials += i64(blockIdx.x / p.queries) * shares * p.queries + query;
  auto h = p.head(blockIdx.x / p.queries);
  wait_for_earlier_kernel();
  float top = -infinity<float>(), sum = 0, result = 0;
#pragma unroll 4
  for (int i = column % kWarp; i < shares; i += kWarp)
    top = quick_max(top, partials[i * p.queries].top);
  top = warp_reduce(top, [](float a, float b) { return quick_max(a, b); });
#pragma unroll 8
  for (int i = slice; i < shares; i += kSlices) {
    const auto& part = partials[i * p.queries];
    float weight = quick_exp2((part.top - or_zero<float>(top)) * kLog2E);
    sum += weight * part.sum, result += weight * part.row[column];
  }
  if (column == 0) sums[slice] = sum;
  results[slice][column] = result;
  __syncthreads();
  if (slice > 0) return;
  for (int i = 1; i < kSlices; ++i) sum += sums[i], result += results[i][column];
  result *= p.conclude(h, query, top, sum, column == 0);
  if (column < p.width) h.out(query, column) = narrow<typename P::Stored>(result);
}

}  // namespace ok
