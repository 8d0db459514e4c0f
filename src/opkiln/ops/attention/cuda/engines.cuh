// An engine does the two kinds of product that attention needs, forward and backward:
//
//   gemm_ss   sums += a b^T, with both in shared memory, as for S = Q K^T
//   gemm_rs   sums += a b, with a still in the registers of an accumulator, as for O += P V
//
// gemm_ss<true> gives the same bits as gemm_ss with a and b exchanged. So the backward pass, which
// also computes K Q^T, sees the very scores that the forward pass saw.
//
// The three engines here are rungs of the ladder. bf16x3_engine.cuh has a fourth.
#pragma once
#include "tf32x3.cuh"
#include "tiles.cuh"

namespace ok {

struct WithPaddedTiles {
  template <class T, int kRows, int kHead> using Tile = RowTile<T, kRows, kHead, false>;
};

// Padding costs fewer registers, but a copy into rows that start off 128 bytes is slower. That
// shows when the memory bus is the limit.
template <class Engine>
struct Swizzled : Engine {
  template <class T, int kRows, int kHead> using Tile = RowTile<T, kRows, kHead, true>;
};

// Fused multiply-adds on the ordinary cores serve any card.
struct Fma : WithPaddedTiles {
  template <bool = false, int kRows, int kStep, class T, int kHeight, int kHead, bool kSwizzled>
  static OK_INLINE void gemm_ss(Accumulator<kRows, kStep>& sums,
                                const RowTile<T, kHeight, kHead, kSwizzled>& a, int first_row,
                                const RowTile<T, kStep, kHead, kSwizzled>& b) {
#pragma unroll 1
    for (int d = 0; d < kHead; d += 4) {
      Array<float, 4> own[kRows / 8], other;
      sums.each([&](float& sum, int r, int c) {
        if (c == 0) own[r] = Vector<T, 4>::load(a.at(first_row + sums.row(r), d)).unpack();
        if (r == 0) other = Vector<T, 4>::load(b.at(sums.column(c), d)).unpack();
#pragma unroll
        for (int e = 0; e < 4; ++e) sum = fmaf(own[r][e], other[e], sum);
      });
    }
  }

  template <int kRows, int kStep, class T, int kHead, bool kSwizzled>
  static OK_INLINE void gemm_rs(Accumulator<kRows, kHead>& sums, Accumulator<kRows, kStep>& a,
                                const RowTile<T, kStep, kHead, kSwizzled>& b) {
#pragma unroll 1
    for (int lane = 0; lane < 4; ++lane) {  // The four lanes that share a row take turns.
#pragma unroll
      for (int j = 0; j < kStep / 4; ++j) {
        int row = j / 2 * 8 + 2 * lane + j % 2;
        float weight[kRows / 8];
        Array<float, 2> pair;
        sums.each([&](float& sum, int r, int c) {
          if (c == 0) weight[r] = __shfl_sync(0xffffffff, a(r, j), lane, 4);
          if (r == 0 && c % 2 == 0) pair = Vector<T, 2>::load(b.at(row, sums.column(c))).unpack();
          sum = fmaf(weight[r], pair[c % 2], sum);
        });
      }
    }
  }
};

// mma.sync runs 16-bit types on tensor cores. Two neighbouring 16 x 8 tiles of an accumulator, once
// rounded, are laid out just as the A operand of the next product.
struct Mma : WithPaddedTiles {
  template <bool = false, int kRows, int kStep, class T, int kHeight, int kHead, bool kSwizzled>
  static OK_INLINE void gemm_ss(Accumulator<kRows, kStep>& sums,
                                const RowTile<T, kHeight, kHead, kSwizzled>& a, int first_row,
                                const RowTile<T, kStep, kHead, kSwizzled>& b) {
    int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int d = 0; d < kHead; d += 16) {
      u32 left[kRows / 16][4], right[4];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i)
        ldmatrix(left[i], a.at(first_row + 16 * i + lane % 16, d + lane / 16 * 8));
#pragma unroll
      for (int j = 0; j < kStep / 16; ++j) {
        ldmatrix(right, b.at(16 * j + lane / 16 * 8 + lane % 8, d + lane / 8 % 2 * 8));
        add<T>(sums, j, left, right);
      }
    }
  }

  template <int kRows, int kStep, class T, int kHead, bool kSwizzled>
  static OK_INLINE void gemm_rs(Accumulator<kRows, kHead>& sums, Accumulator<kRows, kStep>& a,
                                const RowTile<T, kStep, kHead, kSwizzled>& b) {
    int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
      u32 left[kRows / 16][4], right[4];
#pragma unroll
      for (int e = 0; e < kRows / 4; ++e) {
        float* pair = a.at[e / 4][2 * k + e % 4 / 2] + e % 2 * 2;
        left[e / 4][e % 4] = Vector<T, 2>::pack({pair[0], pair[1]}).words[0];
      }
#pragma unroll
      for (int j = 0; j < kHead / 16; ++j) {
        ldmatrix<true>(right, b.at(16 * k + lane % 16, 16 * j + lane / 16 * 8));
        add<T>(sums, j, left, right);
      }
    }
  }

  // Adds one step's products to columns 16 j and on.
  template <class T, class S, int kDown>
  static OK_INLINE void add(S& sums, int j, const u32 (&left)[kDown][4], const u32 (&right)[4]) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      mma_m16n8k16<T>(sums.at[i][2 * j], left[i], {right[0], right[1]});
      mma_m16n8k16<T>(sums.at[i][2 * j + 1], left[i], {right[2], right[3]});
    }
  }
};

// float32 runs on tensor cores too; see tf32x3.cuh. Splitting a value takes more instructions than
// multiplying it does, so all else here is about saving them.
struct Tf32x3 : WithPaddedTiles {
  // Adds one step's products to columns 8 j and on.
  template <bool kExchanged = false, class S, int kDown>
  static OK_INLINE void add(S& sums, int j, const Tf32Parts<4> (&a)[kDown], const u32 (&right)[4]) {
    Tf32Parts<2> b;
#pragma unroll
    for (int e = 0; e < 4; ++e) b.set(e / 2, e % 2, right[e]);
#pragma unroll
    for (int i = 0; i < kDown; ++i) add_product<kExchanged>(sums.at[i][j], a[i], b);
  }

  // ldmatrix moves floats too, as pairs of halves: 8 x 4 of them to a matrix.
  template <bool kExchanged = false, int kRows, int kStep, int kHeight, int kHead, bool kSwizzled>
  static OK_INLINE void gemm_ss(Accumulator<kRows, kStep>& sums,
                                const RowTile<float, kHeight, kHead, kSwizzled>& a, int first_row,
                                const RowTile<float, kStep, kHead, kSwizzled>& b) {
    int lane = threadIdx.x % kWarp;
#pragma unroll 2
    for (int d = 0; d < kHead; d += 16) {
      Tf32Parts<4> left[kRows / 16];
      u32 bits[4];
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) {
        ldmatrix(bits, a.at(first_row + i / 2 * 16 + lane % 16, d + i % 2 * 8 + lane / 16 * 4));
#pragma unroll
        for (int e = 0; e < 4; ++e) left[i / 2].set(i % 2, e, bits[e]);
      }
#pragma unroll
      for (int j = 0; j < kStep / 8; ++j) {
        ldmatrix(bits, b.at(8 * j + lane % 8, d + lane / 8 * 4));
        add<kExchanged>(sums, j, left, bits);
      }
    }
  }

  // The instruction wants columns t and t + 4 where a thread has 2t and 2t + 1. A sum does not mind
  // its order, so b's rows are taken in that order too. `sums` may cover only some of b's columns.
  template <int kRows, int kStep, int kColumns, int kHead, bool kSwizzled>
  static OK_INLINE void gemm_rs(Accumulator<kRows, kColumns>& sums, Accumulator<kRows, kStep>& a,
                                const RowTile<float, kStep, kHead, kSwizzled>& b,
                                int first_column = 0) {
    int g = first_column + threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
      Tf32Parts<4> left[kRows / 16];
#pragma unroll
      for (int e = 0; e < kRows / 2; ++e) {
        float weight = a.at[e / 8][2 * k + e / 4 % 2][e % 2 * 2 + e % 4 / 2];
        left[e / 8].set(e / 4 % 2, e % 4, bit_cast<u32>(weight));
      }
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        u32 bits[4];
#pragma unroll
        for (int e = 0; e < 4; ++e)
          bits[e] = bit_cast<u32>(*b.at(16 * k + e / 2 * 8 + 2 * t + e % 2, 8 * j + g));
        add(sums, j, left, bits);
      }
    }
  }
};

}  // namespace ok
