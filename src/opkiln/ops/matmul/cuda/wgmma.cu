// Hopper's two new instructions, in the plainest kernel that uses both (sm_90).
//
// In mma.cu every thread computes addresses, copies its bytes, and loads fragments into registers.
// Here one thread asks TMA for a whole tile, and wgmma reads its operands straight from shared
// memory, so no thread ever touches an operand. There is still one block for each output tile, and
// all warps do the same work; hopper.cu changes both.
#include "sm90/pipeline.cuh"
#include "sm90/product.cuh"

#include "../product.h"
#include "shared_memory.cuh"

namespace ok {

constexpr int kSide = 128, kDepth = 64, kStages = 3;

// Two warpgroups share a tile of 128 x 128, and each takes 64 of its rows.
template <u32 kSharedBytes, bool kAKMajor, bool kBKMajor, class P, class Index = typename P::Index>
__global__ void __launch_bounds__(2 * kWarpgroup, 2)
    matmul_wgmma(const __grid_constant__ TmaTensor<Index> a,
                 const __grid_constant__ TmaTensor<Index> b, P p) {
  using T = typename P::Stored;
  struct Stage {
    Box<T, 64> a[2], b[2];
  };
  struct Shared {
    Stage stages[kStages];
    Mbarrier full[kStages];
  };
  auto& shared = dynamic_shared<Shared, kSharedBytes>();
  auto tile = p.tile(blockIdx.x, kSide, kSide);
  auto one = p[tile.matrix];
  int warp = uniform_warp_index(), steps = ceil_div<Index>(p.k, kDepth);

  // Starts the loads for one step of k. They report their bytes to the stage's mbarrier, and what
  // lies outside a matrix arrives as zeros.
  auto load = [&](int step) {
    if (threadIdx.x != 0 || step >= steps) return;
    Stage& stage = shared.stages[step % kStages];
    Mbarrier& full = shared.full[step % kStages];
    full.arrive_and_expect(sizeof(Stage));
    for (int half = 0; half < 2; ++half) {
      stage.a[half].template load<kAKMajor>(a.map, full, tile.row + 64 * half, step * kDepth,
                                            a.matrix_at(one.a.data - p.a));
      stage.b[half].template load<kBKMajor>(b.map, full, tile.column + 64 * half, step * kDepth,
                                            b.matrix_at(one.b.data - p.b));
    }
  };

  // Prologue: set up the mbarriers, and fill every stage.
  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : shared.full) barrier.init(1);
    fence_mbarrier_init();
  }
  __syncthreads();
  for (int step = 0; step < kStages; ++step) load(step);

  // Mainloop: wait for a stage, multiply it, and refill it once both warpgroups have finished.
  Accumulator<16, kSide> c;
  fence_operands(c);
  for (int step = 0; step < steps; ++step) {
    Stage& stage = shared.stages[step % kStages];
    shared.full[step % kStages].wait(step / kStages % 2);
    start_gemm_ss<kDepth, kAKMajor, kBKMajor>(c, stage.a[warp / 4], 0, stage.b[0], true);
    wgmma_wait<0>();
    fence_operands(c);
    __syncthreads();
    load(step + kStages);
  }

  // Epilogue: each thread stores its own elements.
  c.each([&](float sum, int r, int j) {
    p.put(one, 0, tile.row + 16 * warp + c.row(r), tile.column + c.column(j), sum);
  });
}

}  // namespace ok
