// An engine for float32 on sm_90; see engines.cuh. Four warps multiply together, and each value is
// the sum of three bfloat16 parts; see sm90/bf16x3.cuh.
#pragma once
#include "sm90/bf16x3.cuh"

#include "tiles.cuh"

namespace ok {

struct Bf16x3 {
  using Eight = Vector<bf16, 8>;

  // Eight floats arrive in the places of their first two parts, and the warp that asked for them
  // splits them there. So a tile needs no second buffer, and no barrier before it is split.
  template <class, int kRows, int kHead>
  struct Tile {
    SharedTile<bf16, kRows, kHead> parts[3];

    OK_INLINE bf16* place(int part, int row, int column) {
      return parts[part].boxes[column / 64].at(row, column % 64);
    }

    template <class Config, class F>
    static OK_INLINE void for_own_eights(F f) {
      constexpr int kAcross = kHead / 8, kDown = Config::kThreads / kAcross;
#pragma unroll 2
      for (int i = 0; i < kRows; i += kDown)
        f(i + threadIdx.x / kAcross, threadIdx.x % kAcross * 8);
    }

    template <class Config>
    OK_INLINE void load(Matrix<const float> from, int first, int rows, int columns) {
      for_own_eights<Config>([&](int row, int column) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          int left = (half * kHead + column) / 2;  // so that neighbouring lanes share a sector
          bool inside = first + row < rows && left < columns;
          const float* source = inside ? from.row(first + row) + left : from.data;
          cp_async<16>(place(left / 4 % 2, row, left / 8 * 8), source, inside ? 16 : 0);
        }
      });
      cp_async_commit();
    }

    template <class Config>
    OK_INLINE void complete() {
      __syncwarp();
      for_own_eights<Config>([&](int row, int column) {
        Array<Eight, 2> halves = {Eight::load(place(0, row, column)),
                                  Eight::load(place(1, row, column))};
        split_in_three(bit_cast<Array<float, 8>>(halves),
                       [&](int part, Eight values) { values.store(place(part, row, column)); });
      });
      fence_async_proxy();
    }
  };

  // Unlike the other engines, this one overwrites the sums, so they must still be 0.
  template <bool kExchanged = false, int kStep, int kHeight, int kHead>
  static OK_INLINE void gemm_ss(Accumulator<16, kStep>& sums, const Tile<float, kHeight, kHead>& a,
                                int first_row, const Tile<float, kStep, kHead>& b) {
    int first = kHeight > 64 ? __shfl_sync(0xffffffff, first_row / 64 * 64, 0) : 0;
    multiply_parts<kHead / 16>(sums, [&](int left, int right, int d, bool add) {
      const auto& of_a = a.parts[kExchanged ? right : left];
      const auto& of_b = b.parts[kExchanged ? left : right];
      wgmma_ss<bf16, kStep, true, true>(sums.at[0][0], of_a.template descriptor<true>(d, first),
                                        of_b.template descriptor<true>(d), add);
    });
  }

  // Truncation would build up in a sum over all keys, so ordinary additions carry that sum.
  template <int kStep, int kHead>
  static OK_INLINE void gemm_rs(Accumulator<16, kHead>& sums, Accumulator<16, kStep>& a,
                                const Tile<float, kStep, kHead>& b) {
    RegisterParts<kStep> parts([&](int k) { return a.tile(k); });
#pragma unroll
    for (int j = 0; j < kHead / 64; ++j) {
      Accumulator<16, 64> terms;
      multiply_parts<kStep / 16>(terms, [&](int left, int right, int k, bool add) {
        wgmma_rs<bf16, 64, false>(terms.at[0][0], parts.at[left][k].words.at,
                                  b.parts[right].boxes[j].template descriptor<false>(k), add);
      });
      terms.each([&](float term, int r, int c) { sums(r, 16 * j + c) += term; });
    }
  }
};

}  // namespace ok
