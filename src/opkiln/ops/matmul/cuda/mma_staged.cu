// mma.cu for operands that cp.async cannot copy: rows that start anywhere, or any on sm_75, which
// lacks the instruction. The next tiles wait in registers while the present ones are multiplied.
#include "mma_parts.cuh"

namespace ok {

// A tile on its way to shared memory. With kAligned it travels in vectors of 16 bytes. Otherwise a
// thread loads two neighbours by themselves, and stores them as a pair.
template <class To, int kThreads, bool kAligned, class T>
struct Prefetcher {
  static constexpr int kRun = kAligned ? 8 : 2, kPieces = kAligned ? 1 : 2;
  static constexpr int kAcross = To::kColumns / kRun, kDown = kThreads / kAcross;
  static_assert(To::kRows % kDown == 0, "every thread loads the same number of runs");
  using Piece = Vector<T, kRun / kPieces>;
  Array<Piece, kPieces> held[To::kRows / kDown];

  static OK_INLINE int row() { return threadIdx.x / kAcross; }
  static OK_INLINE int column() { return threadIdx.x % kAcross * kRun; }

  template <class Index>
  OK_INLINE void fetch(const Lines<T, Index>& from, Index first_line, Index first_k, Index end) {
    constexpr bool kKMajor = To::kKMajor;
    Index line = first_line + (kKMajor ? row() : column()),
          k = first_k + (kKMajor ? column() : row());
    Index rows_left = kKMajor ? from.count - line : end - k;
    Index columns_left = kKMajor ? end - k : from.count - line;
    i64 down = kDown * i64(kKMajor ? from.line_step : from.inner_step);
    const T* source = from.at(line, k);
#pragma unroll
    for (int i = 0; i < To::kRows / kDown; ++i, source += down) {
#pragma unroll
      for (int e = 0; e < kPieces; ++e) {
        held[i][e] = {};
        if (i * kDown < rows_left && e < columns_left) held[i][e] = Piece::load(source + e);
      }
    }
  }

  OK_INLINE void deliver(To& to) const {
#pragma unroll
    for (int i = 0; i < To::kRows / kDown; ++i)
      bit_cast<Vector<T, kRun>>(held[i]).store(to.at(row() + i * kDown, column()));
  }
};

// Both operands are dense along their rows. An aligned one's rows also end on 16 bytes.
template <u32 kSharedBytes, class Tile, bool kAligned, bool kAKMajor, bool kBKMajor, bool kCAligned,
          class P>
__global__ void __launch_bounds__(Tile::kThreads) matmul_mma_staged(P p) {
  using T = typename P::Stored;
  using Index = typename P::Index;
  using Stage = MmaStage<Tile, kAKMajor, kBKMajor, T>;
  union Shared {
    Stage stages[2];
    MmaEpilogue<Tile, kCAligned, P> epilogue;
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();

  auto tile = p.tile(blockIdx.x, Tile::kHeight, Tile::kWidth);
  auto one = p[tile.matrix];
  Index begin = blockIdx.y * p.per_split, end = smaller(p.k, begin + p.per_split);
  Prefetcher<decltype(Stage::a), Tile::kThreads, kAligned, T> a;
  Prefetcher<decltype(Stage::b), Tile::kThreads, kAligned, T> b;

  // Each turn fetches one step, and meanwhile multiplies the step before it.
  typename Tile::Sums sums;
  int stage = 0;
#pragma unroll 1
  for (Index k = begin;; k += Tile::kDepth, stage ^= 1) {
    if (k < end) {
      a.fetch(one.a, tile.row, k, end);
      b.fetch(one.b, tile.column, k, end);
    }
    if (k > begin) {
#pragma unroll
      for (int d = 0; d < Tile::kDepth; d += 16) {
        Fragments<Tile, T> fragments;
        fragments.load(shared.stages[stage ^ 1], d);
        fragments.multiply_into(sums);
      }
    }
    if (k >= end) break;
    a.deliver(shared.stages[stage].a);
    b.deliver(shared.stages[stage].b);
    __syncthreads();  // With two stages, this also keeps the next stores off what is being read.
  }
  shared.epilogue.store(p, tile, sums);
}

}  // namespace ok
