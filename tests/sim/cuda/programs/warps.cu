// Shuffles, votes, barriers that count, atomics and cooperative groups.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

#include "testing.h"

namespace cg = cooperative_groups;
constexpr unsigned kAll = 0xffffffff;

__global__ void shuffles() {
  int t = threadIdx.x + threadIdx.y * blockDim.x, lane = t % warpSize, base = t - lane;
  REQUIRE(__shfl_sync(kAll, t, 3) == base + 3);
  REQUIRE(__shfl_sync(kAll, t, 11, 8) == t / 8 * 8 + 3);
  REQUIRE(__shfl_up_sync(kAll, t, 2) == (lane < 2 ? t : t - 2));
  REQUIRE(__shfl_up_sync(kAll, t, 2, 16) == (lane % 16 < 2 ? t : t - 2));
  REQUIRE(__shfl_down_sync(kAll, t + 0.5, 5) == (lane > 26 ? t : t + 5) + 0.5);
  REQUIRE(__shfl_down_sync(kAll, t, 1, 4) == (lane % 4 == 3 ? t : t + 1));
  REQUIRE(__shfl_xor_sync(kAll, (long long)t << 40, 9) == (long long)(t ^ 9) << 40);
  REQUIRE(__shfl_xor_sync(kAll, t, 16, 16) == (lane < 16 ? t : t - 16));
  unsigned thirds = __ballot_sync(kAll, lane % 3 == 0);
  REQUIRE(thirds == 0x49249249);
  if (lane % 3 == 0) REQUIRE(__shfl_sync(thirds, t, 30) == base + 30 && __reduce_add_sync(thirds, 1) == 11);
  __syncwarp();
  REQUIRE(__any_sync(kAll, lane == 7) && !__all_sync(kAll, lane != 7) && __all_sync(kAll, 1));
  REQUIRE(__match_any_sync(kAll, lane / 8) == 0xffu << lane / 8 * 8);
  REQUIRE(__reduce_min_sync(kAll, -lane) == -31 && __reduce_max_sync(kAll, unsigned(-lane)) == kAll);
  REQUIRE(__syncthreads_count(t < 40) == 40 && __syncthreads_or(t == 63) && !__syncthreads_and(t != 63));
  if (lane < 5) REQUIRE(__activemask() == 31);
}

struct Totals { int add, least, most, bits, swapped; unsigned wraps; float real; double wide; unsigned long long big; };

__global__ void atomics(Totals* t) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(&t->add, 3);
  atomicSub(&t->add, 1);
  atomicMin(&t->least, -i);
  atomicMax(&t->most, i);
  atomicOr(&t->bits, 1 << i % 5);
  atomicCAS(&t->swapped, 0, 42);
  atomicInc(&t->wraps, 6);
  atomicAdd(&t->real, 0.5f);
  atomicAdd(&t->wide, 0.25);
  atomicAdd(&t->big, 1ull << 33);
}

__device__ int sum_over(cg::thread_group group, int* scratch, int value) {
  for (int step = group.size() / 2; step > 0; step /= 2) {
    scratch[group.thread_rank()] = value;
    group.sync();
    if (group.thread_rank() < step) value += scratch[group.thread_rank() + step];
    group.sync();
  }
  return value;
}

__global__ void groups() {
  __shared__ int scratch[64];
  cg::thread_block block = cg::this_thread_block();
  int t = block.thread_rank(), total = sum_over(block, scratch, t);
  if (t == 0) REQUIRE(total == 63 * 32);
  cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
  REQUIRE(tile.thread_rank() == t % 8 && tile.meta_group_rank() == t / 8 && tile.meta_group_size() == 8);
  REQUIRE(tile.shfl(t, 2) == t / 8 * 8 + 2 && tile.shfl_down(t, 1) == (t % 8 == 7 ? t : t + 1));
  REQUIRE(tile.shfl_xor(t, 1) == (t ^ 1) && tile.ballot(t % 2) == 0xaa && tile.any(t % 8 == 1));
  REQUIRE(cg::reduce(tile, t, cg::greater<int>()) == (t | 7) && cg::reduce(tile, 1.5f, cg::plus<float>()) == 12);
  REQUIRE(cg::inclusive_scan(tile, 2) == 2 * (t % 8 + 1) && cg::exclusive_scan(tile, 2) == 2 * (t % 8));
  total = sum_over(cg::tiled_partition(block, 16), scratch + t / 16 * 16, 1);
  if (t % 16 == 0) REQUIRE(total == 16);
  cg::sync(block);
  if (t % 4 == 0) {
    cg::coalesced_group active = cg::coalesced_threads();
    REQUIRE(active.size() == 8 && active.thread_rank() == t % 32 / 4 && active.shfl(t, 1) == t / 32 * 32 + 4);
  }
}

int main() {
  shuffles<<<3, dim3(16, 4)>>>();
  EXPECT(device_agrees());
  groups<<<2, 64>>>();
  EXPECT(device_agrees());
  Totals* totals = zeros<Totals>(1);
  atomics<<<5, 20>>>(totals);
  Totals t = fetch(totals);
  EXPECT(t.add == 200 && t.least == -99 && t.most == 99 && t.bits == 31 && t.swapped == 42 && t.wraps == 100 % 7);
  EXPECT(t.real == 50 && t.wide == 25 && t.big == 100ull << 33);
  return finish();
}
