// The gradients of FlashAttention, from weights that are computed again tile by tile.
//
// A query's gradient sums over keys, and a key's over queries. So there are two passes, in which a
// block owns rows of one side while the other side goes by. That repeats two of the five products,
// but needs no atomics, and the bits are the same on every run.
#include "weights.cuh"

namespace ok {

// Eight lanes for each query, the padding's included.
template <bool kAligned, class P>
__global__ void attention_notes(P p, u32 blocks_of_head) {
  using T = typename P::Stored;
  using Run = Vector<T, kAligned ? 16 / sizeof(T) : 1>;
  constexpr int kRun = Run::kBytes / sizeof(T);
  auto h = p.head(blockIdx.x / blocks_of_head);
  int query = blockIdx.x % blocks_of_head * (blockDim.x / 8) + threadIdx.x / 8;
  float mean = 0;
  for (int d = threadIdx.x % 8 * kRun; d < p.width && query < p.queries; d += 8 * kRun) {
    auto grad = Run::load(&h.grad(query, d)).unpack(), out = Run::load(&h.out(query, d)).unpack();
#pragma unroll
    for (int e = 0; e < kRun; ++e) mean += grad[e] * out[e];
  }
  mean = warp_reduce<8>(mean, Plus::combine<float>);
  if (threadIdx.x % 8) return;
  float top = infinity<float>(), inverse = 0;
  if (query < p.queries) top = h.stats(query, 0), inverse = h.stats(query, 1);
  Notes<float>& notes = *h.notes(query);
  notes.top[query % 64] = P::kScoring == Scoring::kRaw ? top * kLog2E - log2f(inverse) : top;
  notes.inverse[query % 64] = inverse, notes.mean[query % 64] = mean;
}

// What a pass computes. Large heads leave no registers for two gradients at once.
enum class Pass { kQueries, kKeysAndValues, kKeys, kValues };

// The two sides are alike: q and k meet to give scores, and grad and v the weights' gradient.
template <Pass kPass, class C, class P>
__global__ void __launch_bounds__(C::kThreads) attention_flash_grad(P p) {
  constexpr bool kOwnsKeys = kPass != Pass::kQueries;
  constexpr bool kOfScores = kPass != Pass::kValues, kOfValues = kOwnsKeys && kPass != Pass::kKeys;
  struct Shared {
    TileOf<C, C::kHeight, P> own_first, own_second;  // q and grad, or k and v
    TileOf<C, C::kStep, P> first, second;            // the other two
  };
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);

  // Under a causal mask, the tiles with the most work start first.
  int rows = kOwnsKeys ? p.keys : p.queries, own = threadIdx.x / kWarp * C::kRows;
  u32 tiles = ceil_div(rows, C::kHeight), number = blockIdx.x / tiles;
  int top = (kOwnsKeys ? blockIdx.x % tiles : tiles - 1 - blockIdx.x % tiles) * C::kHeight;
  int begin = kOwnsKeys ? p.first_query(top) / C::kStep * C::kStep : 0;
  int end = kOwnsKeys ? p.queries : p.keys_seen(top + C::kHeight - 1);
  int members = begin >= end ? 0 : kOwnsKeys ? p.inner.count : 1;
  auto h = kOwnsKeys ? p.head(number, 0) : p.head(number);

  if (members) {
    shared.own_first.template fetch<C>(kOwnsKeys ? h.k : h.q, top, rows, p.depth);
    shared.own_second.template fetch<C>(kOwnsKeys ? h.v : h.grad, top, rows, p.width);
    wait_for<C>(shared.own_first, shared.own_second);
  }
  Sums<C::kRows, P::kHead> of_first, of_values;
  for (int member = 0; member < members; ++member) {
    if (kOwnsKeys) h = p.head(number, member);
    auto fetch_second = [&](int at) {
      shared.second.template fetch<C>(kOwnsKeys ? h.grad : h.v, at, end, p.width);
    };
    auto fetch_first = [&](int at) {
      shared.first.template fetch<C>(kOwnsKeys ? h.q : h.k, at, end, p.depth);
    };
    fetch_second(begin), fetch_first(begin);
    for (int at = begin; at < end; at += C::kStep) {
      Sums<C::kRows, C::kStep> weights, slopes;
      wait_for<C, 1>(shared.second);
      if constexpr (kOfScores) C::Engine::compare(slopes, shared.own_second, own, shared.second);
      wait_for<C>(shared.first);
      C::Engine::compare(weights, shared.own_first, own, shared.first);

      auto query = [&](int r, int c) {
        return kOwnsKeys ? at + weights.column(c) : top + own + weights.row(r);
      };
      auto key = [&](int r, int c) {
        return kOwnsKeys ? top + own + weights.row(r) : at + weights.column(c);
      };
      // A warp's queries all lie in one set of notes.
      int first_query = kOwnsKeys ? at : top + own, noted = first_query % 64;
      const Notes<float>& notes = *h.notes(first_query);
      auto note = [&](int r, int c) {
        return noted + (kOwnsKeys ? weights.column(c) : weights.row(r));
      };
      weights.each([&](float& x, int r, int c) {
        x = noted_weight(p, notes, note(r, c), scored(p, h, x, query(r, c), key(r, c)));
      });
      if ((kOwnsKeys ? top + C::kHeight : at + C::kStep) > p.keys_seen(first_query)) {
        weights.each(
            [&](float& x, int r, int c) { x = key(r, c) < p.keys_seen(query(r, c)) ? x : 0; });
      }
      slopes.each(
          [&](float& x, int r, int c) { x = weights(r, c) * (x - notes.mean[note(r, c)]); });

      if constexpr (kOfValues) C::Engine::blend(of_values, weights, shared.second);
      __syncthreads();
      if (at + C::kStep < end) fetch_second(at + C::kStep);
      if constexpr (kOfScores) C::Engine::blend(of_first, slopes, shared.first);
      __syncthreads();
      if (at + C::kStep < end) fetch_first(at + C::kStep);
    }
  }

  if (kOwnsKeys) h = p.head(number, 0);  // again, so that no registers hold it meanwhile
  of_first.each([&](float& x, int, int) { x *= p.scale; });
  if constexpr (kOfScores)
    of_first.template store<C::kAligned>(kOwnsKeys ? h.dk : h.dq, top + own, rows, p.depth);
  if constexpr (kOfValues) of_values.template store<C::kAligned>(h.dv, top + own, rows, p.width);
}

}  // namespace ok
