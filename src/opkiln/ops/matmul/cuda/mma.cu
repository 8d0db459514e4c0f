// 16-bit products on tensor cores, from sm_80.
//
// One mma.sync multiplies 16 x 16 by 16 x 8 across a warp's registers, and ldmatrix loads those
// fragments from shared memory, transposing them if need be. At that rate the loads must be far
// ahead, on both levels. cp.async keeps kStages - 1 tiles on their way to shared memory, and each
// warp loads its next fragments while it multiplies the present ones.
#include "mma_parts.cuh"

namespace ok {

// Copies an operand's tiles to shared memory. Its rows start on 16 bytes. A thread keeps to one
// column of chunks, so that between two copies its address moves by a fixed amount.
template <class To, int kThreads, class T, class Index>
struct AsyncCopier {
  static constexpr int kAcross = To::kColumns / 8, kDown = kThreads / kAcross;
  static_assert(To::kRows % kDown == 0, "every thread makes the same number of copies");
  const T* source;
  Index row_step, lines_left;
  int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * 8;

  OK_INLINE AsyncCopier(const Lines<T, Index>& from, Index first_line, Index first_k) {
    Index line = first_line + (To::kKMajor ? row : column);
    source = from.at(line, first_k + (To::kKMajor ? column : row));
    row_step = To::kKMajor ? from.line_step : from.inner_step;
    lines_left = from.count - line;
  }

  // Starts the given share of this thread's copies. What lies outside the matrix arrives as zeros.
  template <int kShares>
  OK_INLINE void copy(To& to, Index depth_left, int share) const {
    Index rows_left = To::kKMajor ? lines_left : depth_left - row;
    Index columns_left = To::kKMajor ? depth_left - column : lines_left;
    int bytes = 2 * larger<Index>(0, smaller<Index>(8, columns_left));
#pragma unroll
    for (int i = share * kDown; i < To::kRows; i += kShares * kDown)
      cp_async<16>(to.at(row + i, column), source + i64(i) * row_step, i < rows_left ? bytes : 0);
  }

  OK_INLINE void advance() { source += To::kKMajor ? To::kColumns : i64(To::kRows) * row_step; }
};

template <u32 kSharedBytes, class Tile, int kStages, bool kAKMajor, bool kBKMajor, bool kCAligned,
          class P>
__global__ void __launch_bounds__(Tile::kThreads) matmul_mma(P p) {
  using T = typename P::Stored;
  using Index = typename P::Index;
  using Stage = MmaStage<Tile, kAKMajor, kBKMajor, T>;
  constexpr int kSteps = Tile::kDepth / 16;
  union Shared {
    Stage stages[kStages];
    MmaEpilogue<Tile, kCAligned, P> epilogue;
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();

  auto tile = p.tile(blockIdx.x, Tile::kHeight, Tile::kWidth);
  auto one = p[tile.matrix];
  Index begin = blockIdx.y * p.per_split, depth = smaller(p.k - begin, p.per_split);
  AsyncCopier<decltype(Stage::a), Tile::kThreads, T, Index> a(one.a, tile.row, begin);
  AsyncCopier<decltype(Stage::b), Tile::kThreads, T, Index> b(one.b, tile.column, begin);

  // A stage's copies are spread over all steps but the last, to fit between the products.
  Index unfetched = depth;
  auto fetch = [&](Stage& stage, int share) {
    a.template copy<kSteps - 1>(stage.a, unfetched, share);
    b.template copy<kSteps - 1>(stage.b, unfetched, share);
    if (share < kSteps - 2) return;
    cp_async_commit();
    a.advance();
    b.advance();
    unfetched -= Tile::kDepth;
  };

  // Prologue: start all stages but one, and load the first fragments.
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
#pragma unroll
    for (int share = 0; share < kSteps - 1; ++share) fetch(shared.stages[stage], share);
  }
  typename Tile::Sums sums;
  Fragments<Tile, T> fragments[2];
  cp_async_wait<kStages - 2>();
  __syncthreads();
  fragments[0].load(shared.stages[0], 0);

  // Mainloop: refill the stage before, and multiply this one.
  int stage = 0, before = kStages - 1;
#pragma unroll 1
  for (; depth > 0; depth -= Tile::kDepth) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) {
        cp_async_wait<kStages - 2>();
        __syncthreads();  // The next stage has arrived, and every warp has left this one.
        before = stage;
        stage = stage + 1 < kStages ? stage + 1 : 0;
      }
      fragments[(step + 1) % 2].load(shared.stages[stage], (step + 1) % kSteps * 16);
      if (step < kSteps - 1) fetch(shared.stages[before], step);
      fragments[step % 2].multiply_into(sums);
    }
  }
  cp_async_wait<0>();
  shared.epilogue.store(p, tile, sums);
}

}  // namespace ok
