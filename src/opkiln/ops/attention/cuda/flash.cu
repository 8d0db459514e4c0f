// FlashAttention. A block keeps a tile of Q, and K and V stream past it once, so S = Q K^T and
// P = softmax(S) never leave the registers. naive.h computes every score twice, from global memory.
//
// V loads while S is computed, and the next K while O += P V is.
#include "shared_memory.cuh"
#include "split_kv.cuh"
#include "tiles.cuh"

namespace ok {

template <u32 kSharedBytes, bool kSplitKv, class Config, class Params>
__global__ void __launch_bounds__(Config::kThreads)
    attention_flash(Params params, Partial<Params::kHead>* partials, int keys_of_split) {
  using Engine = typename Config::Engine;
  constexpr int kHeight = Config::kHeight, kStep = Config::kStep, kHead = Params::kHead;
  struct Shared {
    TileOf<Config, kHeight, Params> q;
    TileOf<Config, kStep, Params> k, v;
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();

  // Find the tile. Under a causal mask the last queries have the most work, so they start first.
  u32 tiles = ceil_div(params.queries, kHeight), head = blockIdx.x / tiles;
  int first_query = (tiles - 1 - blockIdx.x % tiles) * kHeight;
  int warp_row = threadIdx.x / kWarp * Config::kRows, warp_query = first_query + warp_row;
  auto h = params.head(head);
  auto band = params.band(h);
  Dropout dropout = params.dropout(h);
  int begin = band.first_key(first_query) / kStep * kStep;
  int end = band.end_of_keys(first_query + kHeight - 1);
  if (kSplitKv) {
    begin += blockIdx.y * keys_of_split;
    end = begin + smaller(end - begin, keys_of_split);
  }
  if (kSplitKv) launch_dependents();

  // Prologue: load Q, and start on the first K.
  Accumulator<Config::kRows, kHead> o;
  OnlineSoftmax<Config::kRows> softmax;
  if (begin < end) {
    shared.q.template load<Config>(h.q, first_query, params.queries, params.qk_size);
    shared.k.template load<Config>(h.k, begin, end, params.qk_size);
    wait_for<Config, 1>(shared.q);
  }

  // Mainloop. A lone warp needs no block-wide barrier before it refills a tile, so it does so at
  // once, and has both K and V on their way.
  constexpr bool kIsAlone = Config::kThreads == kWarp;
  for (int key = begin; key < end; key += kStep) {
    // S = Q K^T.
    kIsAlone ? __syncwarp() : wait_for<Config>(shared.k);
    shared.v.template load<Config>(h.v, key, end, params.v_size);
    if (kIsAlone) wait_for<Config, 1>(shared.k);
    Accumulator<Config::kRows, kStep> s;
    Engine::gemm_ss(s, shared.q, warp_row, shared.k);
    bool is_last = key + kStep >= end;
    kIsAlone && !is_last ? __syncwarp() : wait_for<Config>(shared.v);
    if (!is_last) shared.k.template load<Config>(h.k, key + kStep, end, params.qk_size);

    // P takes the place of S.
    s.each([&](float& x, int r, int c) {
      x = score(params, h, x, warp_query + s.row(r), key + s.column(c));
    });
    if (!band.holds(first_query, kHeight, key, kStep)) mask_edge(band, s, warp_query, key);
    softmax.exponentiate(params, s);
    if constexpr (Params::kDrops)
      for_each_dropped<false>(dropout, s, warp_query, key, [](float& p) { p = 0; });

    // O += P V.
    if (kHead <= 64 || softmax.has_new_max()) softmax.rescale(o);
    if (kIsAlone && !is_last) wait_for<Config, 1>(shared.v);
    Engine::gemm_rs(o, s, shared.v);
  }

  // Epilogue.
  if constexpr (kSplitKv) {
    Partial<kHead>* own = partials + (i64(head) * gridDim.y + blockIdx.y) * params.queries;
#pragma unroll
    for (int r = 0; r < o.kOwnRows; ++r) {
      int query = warp_query + o.row(r);
      float sum = softmax.row_sum(r);
      if (query < params.queries && threadIdx.x % 4 == 0) {
        own[query].max = softmax.row_max(params, r);
        own[query].sum = sum;
      }
    }
    o.template store<true>(Matrix<float>{own->o, kHead + 2, 1}, warp_query, params.queries, kHead);
  } else {
    softmax.normalize(params, h, warp_query, o);
    o.template store<Config::kAligned>(h.out, warp_query, params.queries, params.v_size);
  }
}

}  // namespace ok
