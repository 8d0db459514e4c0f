// Three ways for a warp to do the two products that attention needs, forward and backward:
//
//   compare   sums += a b^T, for the warp's rows of tile a, and all rows of tile b
//   blend     sums += weights b, where the weights are sums too, and never leave their registers
#pragma once
#include "tiles.cuh"

namespace ok {

// Plain multiply-adds, for any card.
struct Plain {
  template <int kRows, int kStep, class T, int kHeight, int kHead>
  static OK_INLINE void compare(Sums<kRows, kStep>& sums, const Tile<T, kHeight, kHead>& a, int top,
                                const Tile<T, kStep, kHead>& b) {
#pragma unroll 1
    for (int d = 0; d < kHead; d += 4) {
      Array<float, 4> own[kRows / 8], other;
      sums.each([&](float& sum, int r, int c) {
        if (c == 0) own[r] = Vector<T, 4>::load(&a.at[top + sums.row(r)][d]).unpack();
        if (r == 0) other = Vector<T, 4>::load(&b.at[sums.column(c)][d]).unpack();
#pragma unroll
        for (int e = 0; e < 4; ++e) sum = fmaf(own[r][e], other[e], sum);
      });
    }
  }

  template <int kRows, int kStep, class T, int kHead>
  static OK_INLINE void blend(Sums<kRows, kHead>& sums, Sums<kRows, kStep>& weights,
                              const Tile<T, kStep, kHead>& b) {
#pragma unroll 1
    for (int lane = 0; lane < 4; ++lane) {  // of the four that share a row, each takes its turn
#pragma unroll
      for (int j = 0; j < kStep / 4; ++j) {
        const T* row = b.at[j / 2 * 8 + 2 * lane + j % 2];
        float weight[kRows / 8];
        Array<float, 2> pair;
        sums.each([&](float& sum, int r, int c) {
          if (c == 0) weight[r] = __shfl_sync(0xffffffff, weights(r, j), lane, 4);
          if (r == 0 && c % 2 == 0) pair = Vector<T, 2>::load(row + sums.column(c)).unpack();
          sum = fmaf(weight[r], pair[c % 2], sum);
        });
      }
    }
  }
};

// Tensor cores, for 16-bit types. Two neighbouring blocks of sums, once rounded, are laid out just
// as the left operand of the next product.
struct Mma {
  template <int kRows, int kStep, class T, int kHeight, int kHead>
  static OK_INLINE void compare(Sums<kRows, kStep>& sums, const Tile<T, kHeight, kHead>& a, int top,
                                const Tile<T, kStep, kHead>& b) {
    int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int d = 0; d < kHead; d += 16) {
      u32 left[kRows / 16][4], right[4];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i)
        ldmatrix(left[i], &a.at[top + 16 * i + lane % 16][d + lane / 16 * 8]);
#pragma unroll
      for (int j = 0; j < kStep / 16; ++j) {
        ldmatrix(right, &b.at[16 * j + lane / 16 * 8 + lane % 8][d + lane / 8 % 2 * 8]);
        add<T>(sums, j, left, right);
      }
    }
  }

  template <int kRows, int kStep, class T, int kHead>
  static OK_INLINE void blend(Sums<kRows, kHead>& sums, Sums<kRows, kStep>& weights,
                              const Tile<T, kStep, kHead>& b) {
    int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
      u32 left[kRows / 16][4], right[4];
#pragma unroll
      for (int e = 0; e < kRows / 4; ++e) {
        float* pair = weights.at[e / 4][2 * k + e % 4 / 2] + e % 2 * 2;
        left[e / 4][e % 4] = Vector<T, 2>::pack({pair[0], pair[1]}).words[0];
      }
#pragma unroll
      for (int j = 0; j < kHead / 16; ++j) {
        ldmatrix<true>(right, &b.at[16 * k + lane % 16][16 * j + lane / 16 * 8]);
        add<T>(sums, j, left, right);
      }
    }
  }

  // To columns 16 j and on.
  template <class T, class S, int kDown>
  static OK_INLINE void add(S& sums, int j, const u32 (&left)[kDown][4], const u32 (&right)[4]) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      mma_m16n8k16<T>(sums.at[i][2 * j], left[i], {right[0], right[1]});
      mma_m16n8k16<T>(sums.at[i][2 * j + 1], left[i], {right[2], right[3]});
    }
  }
};

// Tensor cores for float32: each value is the sum of two tf32 parts, and three of the four products
// of parts are enough. An infinite value has no such parts, and gives NaN.
struct Split {
  template <int N>
  struct Parts {
    u32 high[N], low[N];
    OK_INLINE void set(int i, float x) {
      high[i] = to_tf32(x), low[i] = bit_cast<u32>(x - bit_cast<float>(high[i]));
    }
  };

  // Tensor cores round towards zero, which would build up in a long sum. So that is kept outside.
  static OK_INLINE void add(float (&sums)[4], const Parts<4>& a, float b0, float b1) {
    Parts<2> b;
    b.set(0, b0), b.set(1, b1);
    float terms[4] = {};
    mma_m16n8k8_tf32(terms, a.low, b.high);
    mma_m16n8k8_tf32(terms, a.high, b.low);
    mma_m16n8k8_tf32(terms, a.high, b.high);
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[e] += terms[e];
  }

  template <int kRows, int kStep, int kHeight, int kHead>
  static OK_INLINE void compare(Sums<kRows, kStep>& sums, const Tile<float, kHeight, kHead>& a,
                                int top, const Tile<float, kStep, kHead>& b) {
    int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
#pragma unroll 2
    for (int d = 0; d < kHead; d += 8) {
      Parts<4> left[kRows / 16];
#pragma unroll
      for (int e = 0; e < kRows / 4; ++e)
        left[e / 4].set(e % 4, a.at[top + e / 4 * 16 + e % 2 * 8 + g][d + e % 4 / 2 * 4 + t]);
#pragma unroll
      for (int j = 0; j < kStep / 8; ++j) {
        float b0 = b.at[8 * j + g][d + t], b1 = b.at[8 * j + g][d + t + 4];
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) add(sums.at[i][j], left[i], b0, b1);
      }
    }
  }

  // The instruction wants columns t and t + 4 where a thread has 2t and 2t + 1. A sum does not mind
  // its order, so b's rows are taken in that order too.
  template <int kRows, int kStep, int kHead>
  static OK_INLINE void blend(Sums<kRows, kHead>& sums, Sums<kRows, kStep>& weights,
                              const Tile<float, kStep, kHead>& b) {
    int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int k = 0; k < kStep / 8; ++k) {
      Parts<4> left[kRows / 16];
#pragma unroll
      for (int e = 0; e < kRows / 4; ++e)
        left[e / 4].set(e % 4, weights.at[e / 4][k][e % 2 * 2 + e % 4 / 2]);
#pragma unroll
      for (int j = 0; j < kHead / 8; ++j) {
        float b0 = b.at[8 * k + 2 * t][8 * j + g], b1 = b.at[8 * k + 2 * t + 1][8 * j + g];
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) add(sums.at[i][j], left[i], b0, b1);
      }
    }
  }
};

}  // namespace ok
