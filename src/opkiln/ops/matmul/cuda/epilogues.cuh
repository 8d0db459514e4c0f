// The epilogues that the Hopper products hand to sm90/gemm.cuh.
#pragma once
#include "sm90/epilogue.cuh"

#include "../product.h"

namespace ok {

// Adds the bias and applies the activation. The bias is asked for before the mainloop, so that it
// has arrived by the end.
template <int kGroups, int kWidth, class P>
struct BiasAndActivation {
  struct Shared {
    Vector<float, 2> of_columns[kGroups][kWarpgroup];
  };
  typename P::Stored
      own[2];  // of two columns, or if the product is transposed, of this thread's two rows

  template <class Tile>
  OK_INLINE void load(const P& p, const Tile& tile, int group) {
    int thread = threadIdx.x % kWarpgroup, row = 64 * group + thread / kWarp * 16 + thread % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      own[i] =
          p.stored_bias(P::kTransposed ? tile.row + row + 8 * i : tile.column + 2 * thread + i);
  }

  OK_INLINE void apply(const P& p, Accumulator<16, kWidth>& c, int group, Shared& shared) const {
    if constexpr (P::kTransposed) {
      c.each([&](float& x, int r, int) { x += widen(own[r]); });
    } else if (p.bias) {
      named_barrier_sync<kWarpgroup>(1 + group);  // The last tile's have been read.
      shared.of_columns[group][threadIdx.x % kWarpgroup] =
          Vector<float, 2>::pack({widen(own[0]), widen(own[1])});
      named_barrier_sync<kWarpgroup>(1 + group);
      Array<float, 2> pair;
      c.each([&](float& x, int r, int j) {
        if (r == 0 && j % 2 == 0)
          pair = Vector<float, 2>(shared.of_columns[group][c.column(j) / 2]).unpack();
        x += pair[j % 2];
      });
    }
    c.each([](float& x, int, int) { x = P::activate(x); });
  }
};

// Stores floats straight from the accumulator: split-K partial sums, or a float32 result. Four
// lanes hold eight neighbours in a row, and eight lanes eight in a column: whole sectors either
// way.
template <int kGroups, int kWidth, class P>
struct FloatEpilogue {
  using Index = typename P::Index;
  using Shared = typename BiasAndActivation<kGroups, kWidth, P>::Shared;
  const P& p;
  BiasAndActivation<kGroups, kWidth, P> bias = {};

  OK_INLINE bool is_final() const { return kSame<typename P::Stored, float> && !p.partial; }

  template <class Tile>
  OK_INLINE void begin(const Tile& tile, int group) {
    if (is_final()) bias.load(p, tile, group);
  }

  template <class Tile>
  OK_INLINE void take(Accumulator<16, kWidth>& c, const Tile& tile, int group, Shared& shared) {
    auto one = p[tile.matrix];
    if (is_final()) bias.apply(p, c, group, shared);
    float* out = is_final() ? reinterpret_cast<float*>(one.c) : p.partial_of(one, tile.split, 0, 0);
    Index row_step = is_final() ? p.c_row : P::kTransposed ? 1 : p.n;
    Index step = is_final() ? p.c_column : P::kTransposed ? p.m : 1;
    Index row = tile.row + 64 * group + threadIdx.x % kWarpgroup / kWarp * 16 + c.row(0);
    Index column = tile.column + c.column(0), rows = p.m - row, columns = p.n - column;
    float* to[2] = {out + (i64(row) * row_step + i64(column) * step), to[0] + 8 * i64(row_step)};
    bool in_pairs = step == 1 && row_step % 2 == 0 && p.n % 2 == 0 && u64(out) % 8 == 0;
    if (!P::kTransposed && in_pairs) {
      c.each([&](float x, int r, int j) {
        if (j % 2 == 0 && 8 * r < rows && j * 4 < columns)
          Vector<float, 2>::pack({x, c(r, j + 1)}).store(to[r] + j * 4);
      });
    } else {
      c.each([&](float x, int r, int j) {
        int along = j / 2 * 8 + j % 2;
        if (8 * r < rows && along < columns) to[r][along * step] = x;
      });
    }
  }

  OK_INLINE void prefetch() const {}
  OK_INLINE void advance(int, Shared&) const {}
  OK_INLINE void finish(int, Shared&) const {}
};

// Rounds a tile to 16 bits and keeps it in registers. It then leaves 64 columns at a time, between
// the steps of the next tile. So the tensor cores hardly pause, and the SMs do not all write at
// once.
template <int kGroups, int kWidth, bool kByTma, class P>
struct RoundingEpilogue {
  using T = typename P::Stored;
  using Index = typename P::Index;
  static constexpr int kColumns = smaller(kWidth, 64), kBoxes = ceil_div(kWidth, 64);
  struct Shared {
    Box<T, 64> staging[kGroups][2];  // One of the two is filled while the other is stored.
    typename BiasAndActivation<kGroups, kWidth, P>::Shared bias;
  };
  const P& p;
  const TmaTensor<Index>& out;
  BiasAndActivation<kGroups, kWidth, P> bias = {};
  Vector<T, 8> held[kWidth / 16] = {};
  Index row = 0, column = 0, matrix = 0;  // where those belong; the last is an offset in c
  int next_box = kBoxes, turn = 0;

  OK_INLINE void prefetch() const {
    if (kByTma) out.map.prefetch();
  }

  template <class Tile>
  OK_INLINE void begin(const Tile& tile, int group) {
    bias.load(p, tile, group);
  }

  template <class Tile>
  OK_INLINE void take(Accumulator<16, kWidth>& c, const Tile& tile, int group, Shared& shared) {
    flush(group, shared);
    row = tile.row + 64 * group;
    column = tile.column;
    matrix = p.batch.offsets(tile.matrix)[0];
    next_box = row < p.m ? 0 : kBoxes;
    bias.apply(p, c, group, shared.bias);
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) held[i] = Vector<T, 8>::pack(c.tile(16 * i));
  }

  // Stores the next Box, if there is one. If the width is no multiple of 64, the last Box overlaps
  // the one before it.
  OK_INLINE void advance(int group, Shared& shared) {
    if (next_box == kBoxes) return;
    Box<T, 64>& box = shared.staging[group][turn ^= 1];
    bool is_leader = threadIdx.x % kWarpgroup == 0;
    if (kByTma) {
      if (is_leader) tma_store_wait<1>();
      named_barrier_sync<kWarpgroup>(1 + group);
    }
    // Registers cannot be indexed, so each Box has its own few instructions.
    int own = threadIdx.x / kWarp % 4 * 16;
#pragma unroll
    for (int j = 0; j < kBoxes; ++j) {
      auto tile = [&](int i) { return held[smaller(64 * j, kWidth - kColumns) / 16 + i]; };
      if (j == next_box && P::kTransposed) stage_columns<kColumns>(box, own, tile);
      if (j == next_box && !P::kTransposed) stage_rows<kColumns>(box, own, tile);
    }
    if (kByTma) fence_async_proxy();
    named_barrier_sync<kWarpgroup>(1 + group);

    // From here on, rows and columns are those of the Box, and of c as the caller sees it.
    Index first = column + smaller(64 * next_box++, kWidth - kColumns);
    Index top = P::kTransposed ? first : row, left = P::kTransposed ? row : first;
    if constexpr (kByTma) {
      if (is_leader) out.map.store(&box, left, top, out.matrix_at(matrix));
    } else if constexpr (P::kTransposed) {
      T* corner = p.c + matrix + (i64(top) * p.c_column + i64(left) * p.c_row);
      Index rows = smaller<Index>(p.n - top, kColumns);
      store_by_elements<64>(box, corner, p.c_column, p.c_row, rows, p.m - left);
    } else {
      T* corner = p.c + matrix + (i64(top) * p.c_row + i64(left) * p.c_column);
      store_by_elements<kColumns>(box, corner, p.c_row, p.c_column, p.m - top, p.n - left);
    }
  }

  OK_INLINE void flush(int group, Shared& shared) {
#pragma unroll 1
    while (next_box < kBoxes) advance(group, shared);
  }

  // Shared memory must outlast the stores that read it.
  OK_INLINE void finish(int group, Shared& shared) {
    flush(group, shared);
    if (kByTma && threadIdx.x % kWarpgroup == 0) tma_store_wait<0>();
  }
};

}  // namespace ok
