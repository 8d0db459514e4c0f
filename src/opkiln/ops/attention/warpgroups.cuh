// What the two Hopper kernels are made of. Four warps multiply together, but each holds 16 rows of
// the sums just as it does in the other kernels.
#pragma once
#include "hopper.cuh"
#include "weights.cuh"

namespace ok {

// A tensor map, and how many elements lie between its matrices.
struct Mapped {
  TensorMap map;
  Divisor<i64> unit;
};

// The barriers that pass each stage of a queue from those who fill it to the warps that read it.
template <int kStages>
struct Handover {
  Barrier filled[kStages], emptied[kStages];

  OK_INLINE void initialize(u32 fillers, u32 readers) {
    for (Barrier& barrier : filled) barrier.initialize(fillers);
    for (Barrier& barrier : emptied) barrier.initialize(readers);
  }

  OK_INLINE Barrier& claim(Ring<kStages> at) {
    emptied[at.stage].wait(at.phase ^ 1);
    return filled[at.stage];
  }

  OK_INLINE void wait(Ring<kStages> at) { filled[at.stage].wait(at.phase); }

  OK_INLINE void release(Ring<kStages>& at) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) emptied[at.stage].template arrive_in<1>(0);
    at.advance();
  }
};

// A tile, as Slabs side by side.
template <class T, int kRows, int kColumns>
struct Slabs {
  Slab<T, kRows> at[kColumns / 64];

  // The rows from `first` on, of the matrix that starts at this offset in its tensor.
  OK_INLINE void fetch(const Mapped& from, Barrier& filled, i64 offset, int first) {
    int matrix = from.unit.divide(offset);
#pragma unroll
    for (int j = 0; j < kColumns / 64; ++j)
      at[j].template fetch<true, 1>(from.map, filled, first, 64 * j, matrix);
  }
};

template <int kColumns>
OK_INLINE void settle(Sums<16, kColumns>& sums) {
  sums.each([](float& x, int, int) { pin(x); });
}

// A warp's sums, rounded. Each 16 columns are then laid out as a product's left operand.
template <class T, int kColumns>
struct Rounded {
  Vector<T, 8> at[kColumns / 16];

  OK_INLINE explicit Rounded(Sums<16, kColumns>& sums) {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      Array<float, 8> values;
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e] = sums.at[0][2 * k + e / 4][e % 4];
      at[k] = Vector<T, 8>::pack(values);
#pragma unroll
      for (u32& word : at[k].words.at) pin(word);
    }
  }

  // Columns 64 j and on, to this warp's rows of the slab.
  template <int kRows>
  OK_INLINE void put(int j, Slab<T, kRows>& slab) const {
    int own = threadIdx.x / kWarp * 16, lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < 4; ++k)
      stmatrix(slab.at(own + lane % 16, 16 * k + lane / 16 * 8), at[4 * j + k].words.at);
  }

  // The block's rows start at `first`. They pass through `staging`, to leave in whole cache lines.
  template <int kRows>
  OK_INLINE void store(Slab<T, kRows>& staging, Matrix<T> to, int first, int rows,
                       int columns) const {
    int own = threadIdx.x / kWarp * 16, lane = threadIdx.x % kWarp, left = lane % 8 * 8;
#pragma unroll
    for (int j = 0; j < kColumns / 64; ++j) {
      __syncwarp();
      put(j, staging);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        int row = own + 4 * i + lane / 8;
        if (first + row < rows && 64 * j + left < columns)
          Vector<T, 8>::load(staging.at(row, left)).store(to.row(first + row) + 64 * j + left);
      }
    }
  }
};

// Starts sums = a b^T, for the warpgroup's 64 rows of a.
template <int kStep, class T, int kHeight, int kHead>
OK_INLINE void start_compare(Sums<16, kStep>& sums, const Slabs<T, kHeight, kHead>& a, int group,
                             const Slabs<T, kStep, kHead>& b) {
  begin_products();
#pragma unroll
  for (int d = 0; d < kHead / 16; ++d) {
    wgmma<T, kStep, true, true>(sums.at[0][0],
                                a.at[d / 4].template descriptor<true>(d % 4, 64 * group),
                                b.at[d / 4].template descriptor<true>(d % 4), d > 0);
  }
  commit_products();
}

// Starts sums += weights b.
template <int kStep, class T, int kHead>
OK_INLINE void start_blend(Sums<16, kHead>& sums, const Rounded<T, kStep>& weights,
                           const Slabs<T, kStep, kHead>& b) {
  begin_products();
#pragma unroll
  for (int k = 0; k < kStep / 16; ++k) {
    wgmma_from_registers<T, kHead, false>(sums.at[0][0], weights.at[k].words.at,
                                          b.at[0].template descriptor<false>(k), true);
  }
  commit_products();
}

}  // namespace ok
