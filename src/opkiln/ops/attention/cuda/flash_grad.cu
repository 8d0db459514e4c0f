// The gradients of FlashAttention, with P computed again tile by tile. problem.h has the formulas.
//
// dQ sums over keys, and dK and dV over queries. So there are two passes, in which a block keeps
// rows of one side while the other side streams past. That repeats two of the five products, but
// needs no atomics, and the bits are the same on every run.
#include "shared_memory.cuh"
#include "softmax.cuh"
#include "tiles.cuh"

namespace ok {

// What a pass computes. Large heads leave no registers for dK and dV at once.
enum class Pass { kDq, kDkAndDv, kDk, kDv };

// In float32, a large head leaves shared memory for too few warps to keep an SM busy. So two warps
// take the same rows. One computes S and the other dP, they exchange these, and then each sums half
// of the gradients' columns. That also leaves registers for dK and dV at once.
template <class Config>
struct Exchange {
  using Scores = Accumulator<Config::kRows, Config::kStep>;
  static constexpr int kHalf = Config::kThreads / 2;
  Vector<float, 4> strips[Config::kStep / 8][Config::kThreads];

  OK_INLINE void exchange(const Scores& own, Scores& s, Scores& dp) {
#pragma unroll
    for (int j = 0; j < Config::kStep / 8; ++j) {
      const auto& four = own.at[0][j];
      strips[j][threadIdx.x] = Vector<float, 4>::pack({four[0], four[1], four[2], four[3]});
    }
    __syncthreads();
    auto read = [&](Scores& to, int thread) {
      to.each([&](float& x, int r, int c) {
        x = Vector<float, 4>(strips[c / 2][thread]).unpack()[2 * r + c % 2];
      });
    };
    read(s, threadIdx.x % kHalf);
    read(dp, threadIdx.x % kHalf + kHalf);
  }
};

struct NoExchange {};

// One kernel serves both sides. A pass that keeps keys works on the transposes of S, P and dS.
template <u32 kSharedBytes, Pass kPass, class Config, class Params>
__global__ void __launch_bounds__(Config::kThreads) attention_flash_grad(Params params) {
  using Engine = typename Config::Engine;
  constexpr int kHeight = Config::kHeight, kStep = Config::kStep;
  constexpr bool kKeepsKeys = kPass != Pass::kDq;
  constexpr bool kNeedsDs = kPass != Pass::kDv, kNeedsDv = kKeepsKeys && kPass != Pass::kDk;
  struct Shared : If<Config::kPaired, Exchange<Config>, NoExchange> {
    // S is the product of the two `for_s` tiles, and dP that of the two `for_dp` tiles.
    TileOf<Config, kHeight, Params> kept_for_s, kept_for_dp;  // Q and dO, or K and V
    TileOf<Config, kStep, Params> for_s, for_dp;              // the other two, which stream
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();

  // Find the tile. Under a causal mask, the tiles with the most work start first.
  int rows = kKeepsKeys ? params.keys : params.queries;
  int warp_row = threadIdx.x / kWarp * Config::kRows;
  bool is_partner = Config::kPaired && warp_row >= kHeight;
  if (is_partner) warp_row -= kHeight;
  u32 tiles = ceil_div(rows, kHeight), head = blockIdx.x / tiles;
  int first_row = (kKeepsKeys ? blockIdx.x % tiles : tiles - 1 - blockIdx.x % tiles) * kHeight;
  auto h = kKeepsKeys ? params.head(head, 0) : params.head(head);
  auto band = params.band(h);
  int last_row = first_row + kHeight - 1, real_rows = kKeepsKeys ? band.keys : rows;
  int begin =
      (kKeepsKeys ? band.first_query(first_row) : band.first_key(first_row)) / kStep * kStep;
  int end = kKeepsKeys ? band.end_of_queries(last_row) : band.end_of_keys(last_row);
  int members = begin >= end || first_row >= real_rows ? 0 : kKeepsKeys ? params.inner.count : 1;

  // Prologue: load the rows that stay.
  if (members) {
    shared.kept_for_s.template load<Config>(kKeepsKeys ? h.k : h.q, first_row, real_rows,
                                            params.qk_size);
    shared.kept_for_dp.template load<Config>(kKeepsKeys ? h.v : h.dout, first_row, real_rows,
                                             params.v_size);
    wait_for<Config>(shared.kept_for_s, shared.kept_for_dp);
  }

  // Mainloop. dK and dV also sum over the query heads that share these keys.
  constexpr int kColumns = Params::kHead / (1 + Config::kPaired);
  int first_column = is_partner * kColumns;
  Accumulator<Config::kRows, kColumns> dq_or_dk, dv;
  auto add_product = [&](auto& sums, auto& weights, const auto& tile) {
    if constexpr (Config::kPaired) {
      Engine::gemm_rs(sums, weights, tile, first_column);
    } else {
      Engine::gemm_rs(sums, weights, tile);
    }
  };
  for (int member = 0; member < members; ++member) {
    if (kKeepsKeys) h = params.head(head, member);
    Dropout dropout = params.dropout(h);
    auto load_for_dp = [&](int at) {
      shared.for_dp.template load<Config>(kKeepsKeys ? h.dout : h.v, at, end, params.v_size);
    };
    auto load_for_s = [&](int at) {
      shared.for_s.template load<Config>(kKeepsKeys ? h.q : h.k, at, end, params.qk_size);
    };
    load_for_dp(begin);
    load_for_s(begin);
    for (int at = begin; at < end; at += kStep) {
      // dP = dO V^T and S = Q K^T. They become dS and P in place.
      Accumulator<Config::kRows, kStep> p, ds;
      if constexpr (Config::kPaired) {
        Accumulator<Config::kRows, kStep> own;
        wait_for<Config>(shared.for_dp, shared.for_s);
        Engine::template gemm_ss<kKeepsKeys>(own,
                                             is_partner ? shared.kept_for_dp : shared.kept_for_s,
                                             warp_row, is_partner ? shared.for_dp : shared.for_s);
        shared.exchange(own, p, ds);
      } else {
        wait_for<Config, 1>(shared.for_dp);
        if constexpr (kNeedsDs) Engine::gemm_ss(ds, shared.kept_for_dp, warp_row, shared.for_dp);
        wait_for<Config>(shared.for_s);
        Engine::template gemm_ss<kKeepsKeys>(p, shared.kept_for_s, warp_row, shared.for_s);
      }

      auto query = [&](int r, int c) {
        return kKeepsKeys ? at + p.column(c) : first_row + warp_row + p.row(r);
      };
      auto key = [&](int r, int c) {
        return kKeepsKeys ? first_row + warp_row + p.row(r) : at + p.column(c);
      };
      // All of a warp's queries lie in one BackwardStats.
      int first_query = kKeepsKeys ? at : first_row + warp_row, first_place = first_query % 64;
      const BackwardStats<float>& stats = *h.backward_stats_of(first_query);
      auto place = [&](int r, int c) {
        return first_place + (kKeepsKeys ? p.column(c) : p.row(r));
      };

      // P, and dS = P (dP - D).
      p.each([&](float& x, int r, int c) { x = score(params, h, x, query(r, c), key(r, c)); });
      recompute_p<1>(params, &stats, has_large_scores<1, Params>(&stats), p, place);
      if (kKeepsKeys ? !band.holds(at, kStep, first_row, kHeight)
                     : !band.holds(first_row, kHeight, at, kStep))
        p.each([&](float& x, int r, int c) { x = band.holds(query(r, c), key(r, c)) ? x : 0; });
      if constexpr (Params::kDrops)
        for_each_dropped<kKeepsKeys>(dropout, p, first_row + warp_row, at,
                                     [](float& x) { x = -x; });
      ds.each([&](float& x, int r, int c) {
        x = score_gradient(params, p(r, c), x, stats.delta[place(r, c)]);
        p(r, c) = kept<Params>(p(r, c));
      });

      // dV += P^T dO, and dQ += dS K or dK += dS^T Q. Each tile is refilled as soon as it is free.
      if constexpr (kNeedsDv) add_product(dv, p, shared.for_dp);
      __syncthreads();
      if (at + kStep < end) load_for_dp(at + kStep);
      if constexpr (kNeedsDs) add_product(dq_or_dk, ds, shared.for_s);
      __syncthreads();
      if (at + kStep < end) load_for_s(at + kStep);
    }
  }

  // Epilogue. The head is looked up again, so that no registers had to hold it meanwhile.
  if (kKeepsKeys) h = params.head(head, 0);
  dq_or_dk.each([&](float& x, int, int) { x *= params.scale; });
  if (Params::kDrops) dv.each([&](float& x, int, int) { x *= params.keep_scale; });
  auto store = [&](auto& sums, auto to, int columns) {
    to.data += first_column * to.column_step;
    sums.template store<Config::kAligned>(to, first_row + warp_row, rows, columns - first_column);
  };
  if constexpr (kNeedsDs) store(dq_or_dk, kKeepsKeys ? h.dk : h.dq, params.qk_size);
  if constexpr (kNeedsDv) store(dv, h.dv, params.v_size);
}

}  // namespace ok
