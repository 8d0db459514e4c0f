// The epilogues that the Hopper products hand to sm90/gemm.cuh.
#pragma once
#include "sm90/epilogue.cuh"

#include "../product.h"
#include "ptx/cluster.cuh"

namespace ok {

// How a tile's sums leave the kernel. With kAddedByTma it computes c += a b.
enum class Output { kByTma, kAddedByTma, kByElements, kPartialSums, kClusterSum };

// Adds the bias and applies the activation. The bias is asked for before the mainloop, so that it
// has arrived by the end.
template <int kGroups, int kWidth, class P>
struct BiasAndActivation {
  struct Shared {
    Vector<float, 2> of_columns[kGroups][kWarpgroup];
  };
  // These belong to two columns or, if the product is transposed, to this thread's two rows.
  typename P::Stored own[2];

  template <class Tile>
  OK_INLINE void load(const P& p, const Tile& tile, int group) {
    int thread = threadIdx.x % kWarpgroup, row = 64 * group + thread / kWarp * 16 + thread % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      own[i] =
          p.stored_bias(P::kTransposed ? tile.row + row + 8 * i : tile.column + 2 * thread + i);
  }

  OK_INLINE void add(const P& p, Accumulator<16, kWidth>& c, int group, Shared& shared) const {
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
  }

  OK_INLINE void apply(const P& p, Accumulator<16, kWidth>& c, int group, Shared& shared) const {
    add(p, c, group, shared);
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

// Split-K with no second launch: the blocks of a cluster have each summed a range of k for the same
// tile. They deal out its strips of 8 columns, send each other their sums of those through shared
// memory, and each adds up and stores its own strips. The order of the additions is fixed.
template <int kGroups, int kWidth, class P>
struct ClusterSumEpilogue {
  static constexpr int kStrips = kWidth / 8, kMostSplits = 8 / kGroups;
  struct Shared {
    Vector<float, 4> inbox[kStrips + kMostSplits - 1][kGroups * kWarpgroup];
    typename BiasAndActivation<kGroups, kWidth, P>::Shared bias;
  };
  const P& p;
  u32 splits;
  BiasAndActivation<kGroups, kWidth, P> bias = {};

  // Every thread runs the kernel through this, and so tells the cluster that its block has started.
  // The producer arrives before it waits for a stage. Under compute-sanitizer an arrival appears to
  // block until all have come, and the consumers would then never release that stage.
  template <class Kernel>
  OK_INLINE void announce_and_run(Kernel kernel) const {
    cluster_arrive();
    kernel(*this);
    if (threadIdx.x >= kGroups * kWarpgroup) cluster_wait();  // The consumers wait in take().
  }

  template <class Tile>
  OK_INLINE void begin(const Tile& tile, int group) {
    if (tile.split == 0) bias.load(p, tile, group);
  }

  template <class Tile>
  OK_INLINE void take(Accumulator<16, kWidth>& c, const Tile& tile, int group, Shared& shared) {
    if (tile.split == 0) bias.add(p, c, group, shared.bias);
    cluster_wait();  // Every block has started, so its shared memory exists.
    u32 owner = 0, slot = tile.split;
#pragma unroll
    for (auto& strip : c.at[0]) {
      auto& to = shared.inbox[slot][threadIdx.x];
      if (owner == tile.split) {  // The way between blocks is slow, even to a block itself.
        to = Vector<float, 4>::pack({strip[0], strip[1], strip[2], strip[3]});
      } else {
        store_in_cluster(cluster_address(&to, owner), strip);
      }
      if (++owner == splits) owner = 0, slot += splits;
    }
    cluster_sync();

    auto one = p[tile.matrix];
    auto row = tile.row + threadIdx.x / kWarp * 16 + c.row(0);
#pragma unroll 1
    for (u32 strip = tile.split; strip < kStrips; strip += splits) {
      Array<float, 4> sums = {};
#pragma unroll 2
      for (u32 from = 0; from < splits; ++from) {
        auto more = Vector<float, 4>(shared.inbox[strip - tile.split + from][threadIdx.x]).unpack();
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[e] += more[e];
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        auto column = tile.column + 8 * strip + c.column(e % 2);
        p.put(one, 0, row + e / 2 * 8, column, sums[e], typename P::Stored{});
      }
    }
  }

  OK_INLINE void prefetch() const {}
  OK_INLINE void advance(int, Shared&) const {}
  OK_INLINE void finish(int, Shared&) const {}
};

// Rounds a tile to 16 bits, and stores it through Boxes in shared memory.
//
// With kDefers it stays in registers, and leaves a Box at a time between the steps of the next
// tile. So the tensor cores hardly pause, and the SMs do not all write at once. Where there are no
// such steps, or few, it is quicker to stage all Boxes together and pay for one pair of barriers.
template <int kGroups, int kWidth, Output kOutput, bool kDefers, class P>
struct RoundingEpilogue {
  using T = typename P::Stored;
  using Index = typename P::Index;
  static constexpr int kColumns = smaller(kWidth, 64), kBoxes = ceil_div(kWidth, 64);
  static constexpr bool kAdds = kOutput == Output::kAddedByTma;
  static constexpr bool kByTma = kOutput != Output::kByElements;
  static_assert(!kAdds || kWidth == kBoxes * kColumns, "Boxes that overlap would add twice");
  struct Shared {
    Box<T, 64> staging[kGroups][kDefers ? 2 : kBoxes];  // Of two, one is filled as one is stored.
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
    if (!kDefers) locate(tile, group);
  }

  template <class Tile>
  OK_INLINE void locate(const Tile& tile, int group) {
    row = tile.row + 64 * group;
    column = tile.column;
    matrix = p.batch.offsets(tile.matrix)[0];
  }

  template <class Tile>
  OK_INLINE void take(Accumulator<16, kWidth>& c, const Tile& tile, int group, Shared& shared) {
    flush(group, shared);
    if (kDefers) locate(tile, group);
    bias.apply(p, c, group, shared.bias);
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) held[i] = Vector<T, 8>::pack(c.tile(16 * i));
    if constexpr (kDefers) {
      next_box = row < p.m ? 0 : kBoxes;
    } else if (row < p.m) {
      between_barriers(group, [&] { stage<0>(shared.staging[group]); });
#pragma unroll(kByTma ? kBoxes : 1)
      for (int j = 0; j < kBoxes; ++j) store(shared.staging[group][j], j);
    }
  }

  // Stores the next Box, if there is one.
  OK_INLINE void advance(int group, Shared& shared) {
    if (!kDefers || next_box == kBoxes) return;
    Box<T, 64>& box = shared.staging[group][turn ^= 1];
    between_barriers(group, [&] { stage<0>(&box); });
    store(box, next_box++);
  }

  // Calls fill() once the stores that read the staging memory are done with it.
  template <class Fill>
  OK_INLINE void between_barriers(int group, Fill fill) {
    if (kByTma && threadIdx.x % kWarpgroup == 0) tma_store_wait<kDefers ? 1 : 0>();
    if (kByTma || !kDefers) named_barrier_sync<kWarpgroup>(1 + group);
    fill();
    if (kByTma) fence_async_proxy();
    named_barrier_sync<kWarpgroup>(1 + group);
  }

  // If the width is no multiple of 64, the last Box overlaps the one before it.
  static OK_INLINE int first_column(int j) { return smaller(64 * j, kWidth - kColumns); }

  // Stages the next Box, or all of them. Registers cannot be indexed, so each has its own code.
  template <int kBox>
  OK_INLINE void stage(Box<T, 64>* boxes) const {
    int own = threadIdx.x / kWarp % 4 * 16;
    auto tile = [&](int i) { return held[first_column(kBox) / 16 + i]; };
    if (!kDefers || kBox == next_box) {
      Box<T, 64>& box = boxes[kDefers ? 0 : kBox];
      P::kTransposed ? stage_columns<kColumns>(box, own, tile)
                     : stage_rows<kColumns>(box, own, tile);
    }
    if constexpr (kBox + 1 < kBoxes) stage<kBox + 1>(boxes);
  }

  // Here, rows and columns are those of the Box, and of c as the caller sees it.
  OK_INLINE void store(Box<T, 64>& box, int j) const {
    Index first = column + first_column(j), overlap = 64 * j - first_column(j);
    Index top = P::kTransposed ? first : row, left = P::kTransposed ? row : first;
    if constexpr (kAdds) {
      if (threadIdx.x % kWarpgroup == 0) out.map.add(&box, left, top, out.matrix_at(matrix));
    } else if constexpr (kByTma) {
      if (threadIdx.x % kWarpgroup == 0) out.map.store(&box, left, top, out.matrix_at(matrix));
    } else if constexpr (P::kTransposed) {
      T* corner = p.c + matrix + (i64(top) * p.c_column + i64(left) * p.c_row);
      Index rows = smaller<Index>(p.n - top, kColumns);
      store_by_elements<64>(box, corner, p.c_column, p.c_row, rows, p.m - left, overlap, 0);
    } else {
      T* corner = p.c + matrix + (i64(top) * p.c_row + i64(left) * p.c_column);
      store_by_elements<kColumns>(box, corner, p.c_row, p.c_column, p.m - top, p.n - left, 0,
                                  overlap);
    }
  }

  OK_INLINE void flush(int group, Shared& shared) {
#pragma unroll 1
    while (kDefers && next_box < kBoxes) advance(group, shared);
  }

  // Shared memory must outlast the stores that read it.
  OK_INLINE void finish(int group, Shared& shared) {
    flush(group, shared);
    if (kByTma && threadIdx.x % kWarpgroup == 0) tma_store_wait<0>();
  }
};

}  // namespace ok
