// 16-bit products on sm_90: TMA feeds wgmma, and no thread touches an operand.
//
// Warps have roles. One thread asks the copy engine for tiles, and kGroups warpgroups each multiply
// 64 rows straight from shared memory; barriers pass the stages back and forth. A block stays for
// many tiles, so the next one's loads run under this one's epilogue. In a cluster of two, the
// blocks work one above the other, and each fetches half of b for both.
#include "persistent.cuh"

namespace ok {

// A stage of b: a row for each of its lines if they run along k, and else a Square for every 64.
// Any multiple of 16 lines will do, so that the tiles can be made to fill their last wave.
template <class T, int kWidth, bool kAlongInner>
struct Breadth {
  Slab<T, kAlongInner ? kWidth : 64> slabs[kAlongInner ? 1 : ceil_div(kWidth, 64)];

  // This block's share of it, in boxes of kBox rows.
  template <int kBox, int kCluster>
  OK_INLINE void fetch(const TensorMap& map, Barrier& filled, int line, int k, int matrix) {
    constexpr int kOwnRows = sizeof(slabs) / 128 / kCluster;
#pragma unroll(kBox == 32 ? 1 : 4)  // or the thread runs out of registers
    for (int own = 0; own < kOwnRows; own += kBox) {
      int row = blockIdx.x % kCluster * kOwnRows + own;
      int x = kAlongInner ? k : line + row / 64 * 64, y = kAlongInner ? line + row : k + row % 64;
      map.fetch<kCluster>(reinterpret_cast<T*>(slabs) + 64 * row, filled, x, y, matrix);
    }
  }
};

// For an output that the copy engine cannot store to: a warp's 16 rows of a square.
template <int kColumns, class P, class T, class Index>
OK_INLINE void put_elements(const P& p, T* c, Index top, Index left, Square<T>& square) {
  int first = threadIdx.x / 32 % 4 * 16;
#pragma unroll
  for (int half = 0; half < kColumns; half += 32) {
    int column = half + threadIdx.x % 32;
    T elements[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) elements[i] = *square.at(first + i, column);
    Index rows = column < kColumns && left + column < p.n ? p.m - top - first : 0;
    T* to = c + (i64(top + first) * p.c_row + i64(left + column) * p.c_column);
#pragma unroll
    for (int i = 0; i < 16; ++i, to += p.c_row) {
      if (i < rows) *to = elements[i];
    }
  }
}

// A tensor map counts matrices in units of this many elements; see tensor_maps.py.
template <class Index>
struct Units {
  Divisor<Index> c, a, b;
};

template <int kGroups, int kWidth, int kStages, int kCluster, int kBox, bool kAAlongInner,
          bool kBAlongInner, bool kStoreByTma, class P>
__global__ void __launch_bounds__(128 * (kGroups + 1), 1)
    matmul_hopper(const __grid_constant__ TensorMap c_map, const __grid_constant__ TensorMap a_map,
                  const __grid_constant__ TensorMap b_map, P p, Units<typename P::Index> units,
                  u32 tiles, u32 splits, u32 rows_of_a) {
  using T = typename P::Stored;
  using Index = typename P::Index;
  constexpr int kHeight = 64 * kGroups, kColumns = smaller(kWidth, 64);
  struct Shared {
    Square<T> a[kStages][kGroups], c[kGroups][2];
    Breadth<T, kWidth, kBAlongInner> b[kStages];
    Barrier filled[kStages], emptied[kStages];
  };
  extern __shared__ __align__(1024) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  int group = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);

  if (threadIdx.x == 0) {
    a_map.prefetch(), b_map.prefetch();
    for (Barrier& barrier : shared.filled) barrier.initialize(1);
    for (Barrier& barrier : shared.emptied) barrier.initialize(4 * kGroups * kCluster);
    publish_barriers();
  }
  sync_cluster<kCluster>();
  wait_for_earlier_kernel(), let_next_kernel_start();

  Ring<kStages> ring;
  if (group == kGroups) {
    if constexpr (kGroups > 1) give_up_registers<40>();
    if (threadIdx.x == 128 * kGroups) {
      for_each_tile<kCluster>(p, kHeight, kWidth, tiles, splits,
                              [&](auto tile, Index, Index begin, Index end) {
        auto offsets = p.batch.offsets(tile.matrix);
        int a_matrix = units.a.divide(offsets[1]), b_matrix = units.b.divide(offsets[2]);
        for (Index k = begin; k < end; k += 64, ring.advance()) {
          Barrier& filled = shared.filled[ring.stage];
          shared.emptied[ring.stage].wait(ring.phase ^ 1);
          filled.expect(kGroups * rows_of_a * 64 * sizeof(T) + sizeof(shared.b[0]));
#pragma unroll
          for (int i = 0; i < kGroups; ++i) {
            shared.a[ring.stage][i].template fetch<kAAlongInner, 1>(a_map, filled,
                                                                    tile.row + 64 * i, k, a_matrix);
          }
          shared.b[ring.stage].template fetch<kBox, kCluster>(b_map, filled, tile.column, k,
                                                              b_matrix);
        }
      });
    }
  } else {
    if constexpr (kGroups > 1) take_registers<232>();
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, staging = 0;
    auto release = [&](int stage) {
      if (lane < kCluster) shared.emptied[stage].template arrive_in<kCluster>(lane);
    };

    for_each_tile<kCluster>(p, kHeight, kWidth, tiles, splits,
                            [&](auto tile, Index split, Index begin, Index end) {
      Accumulator<T, kWidth> sums;
      int previous = 0;
      for (Index k = begin; k < end; k += 64, previous = ring.stage, ring.advance()) {
        shared.filled[ring.stage].wait(ring.phase);
        sums.template multiply<kAAlongInner, kBAlongInner>(
            shared.a[ring.stage][group], shared.b[ring.stage].slabs[0], k > begin);
        wait_for_products<1>();  // this stage's are running, and the stage before is free
        if (k > begin) release(previous);
      }
      wait_for_products<0>();
      sums.settle();
      release(previous);

      auto one = p[tile.matrix];
      Index top = tile.row + 64 * group;
      if (top >= p.m) return;
      if (p.partial) return put_pairs(p, one, split, top, tile.column, sums);

      // The sums leave through shared memory, a square at a time, in two buffers by turns.
      // Where they end inside a square, the last one overlaps the one before.
#pragma unroll
      for (int j = 0; j < kWidth; j += 64) {
        int first = smaller(j, kWidth - kColumns);
        Index left = tile.column + first;
        Square<T>& square = shared.c[group][staging ^= 1];
        float* values = sums.values + first / 2;
        if (p.bias) {
#pragma unroll
          for (int e = 0; e < kColumns / 4; ++e) {
            if (first + e / 2 * 8 < j) continue;  // has its bias already
            float bias = p.bias_of(left + e / 2 * 8 + lane % 4 * 2 + e % 2);
            values[e / 2 * 4 + e % 2] += bias, values[e / 2 * 4 + e % 2 + 2] += bias;
          }
        }
        if constexpr (kStoreByTma) {
          if (threadIdx.x % 128 == 0) wait_for_stores<1>();
          sync_warpgroup(group);
        }
#pragma unroll
        for (int step = 0; step < kColumns / 16; ++step) {
          Array<float, 8> results;
#pragma unroll
          for (int e = 0; e < 8; ++e) results[e] = P::activate(values[8 * step + e]);
          stmatrix(square.at(16 * warp + lane % 16, 16 * step + lane / 16 * 8),
                   Vector<T, 8>::pack(results).words.at);
        }
        if constexpr (kStoreByTma) {
          publish_to_copy_engine();
          sync_warpgroup(group);
          if (threadIdx.x % 128 == 0) c_map.store(&square, left, top, units.c.divide(one.c - p.c));
        } else {
          __syncwarp();
          put_elements<kColumns>(p, one.c, top, left, square);
        }
      }
    });
    if (kStoreByTma && threadIdx.x % 128 == 0) wait_for_stores<0>();
  }
  if constexpr (kCluster > 1)
    sync_cluster<kCluster>();  // the other block still signals our barriers
}

}  // namespace ok
