// Small kernels, right and faulty. The argument picks one.
//
// CASE names the compute-sanitizer tool to compare with; `none` keeps a case off real hardware.
// A comment such as "error: race" marks each line that must get a finding, and no other may.
#include <cassert>
#include <map>
#include <string>

#include "testing.h"

std::map<std::string, void (*)()> cases;
#define CASE(name, tool)                                  \
  void run_##name();                                      \
  bool has_##name = (cases[#name] = run_##name, true);    \
  void run_##name()

__global__ void guarded(int* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] += 1;
}
CASE(right_guarded, memcheck) {
  int* x = zeros<int>(100);
  guarded<<<2, 64>>>(x, 100);
  EXPECT(fetch(x + 99) == 1);
}

__global__ void unguarded(int* x) {
  x[blockIdx.x * blockDim.x + threadIdx.x] = 1;  // error: out-of-bounds
}
CASE(write_past_end, memcheck) { unguarded<<<2, 64>>>(zeros<int>(100)); }

__global__ void previous(const int* x, int* y) {
  y[threadIdx.x] = x[int(threadIdx.x) - 1];  // error: out-of-bounds
}
CASE(read_before_start, memcheck) { previous<<<1, 32>>>(zeros<int>(32), zeros<int>(32)); }

__global__ void after_free(int* x) {
  x[threadIdx.x] = 1;  // error: out-of-bounds
}
CASE(use_after_free, memcheck) {
  int* x = zeros<int>(32);
  cudaFree(x);
  after_free<<<1, 32>>>(x);
}

__global__ void through_null(int* x) {
  x[threadIdx.x] = 1;  // error: out-of-bounds
}
CASE(null_pointer, memcheck) { through_null<<<1, 32>>>(nullptr); }

__global__ void through_host(int* x) {
  x[threadIdx.x] = 1;  // error: out-of-bounds
}
CASE(host_pointer, memcheck) { through_host<<<1, 32>>>((int*)malloc(128)); }

__device__ float4 doubled(float4 v) { return make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w); }
__global__ void vector_tail(const float* x, float4* y) {
  y[threadIdx.x] = doubled(reinterpret_cast<const float4*>(x)[threadIdx.x]);  // error: out-of-bounds
}
CASE(vector_past_end, memcheck) { vector_tail<<<1, 8>>>(zeros<float>(30), zeros<float4>(8)); }

__global__ void small_dynamic(int* x) {
  extern __shared__ int tile[];
  tile[threadIdx.x] = 1;  // error: out-of-bounds
  __syncthreads();
  x[threadIdx.x] = tile[1023 - threadIdx.x];
}
CASE(shared_size_in_elements, memcheck) { small_dynamic<<<1, 1024, 1024>>>(zeros<int>(1024)); }

__global__ void into_neighbour(int* x) {
  __shared__ int first[32], second[32];
  second[threadIdx.x] = first[threadIdx.x] = 0;
  __syncthreads();
  first[threadIdx.x + 1] = 1;  // error: out-of-bounds
  __syncthreads();
  x[threadIdx.x] = first[31 - threadIdx.x] + second[31 - threadIdx.x];
}
CASE(shared_into_next_array, memcheck) { into_neighbour<<<1, 32>>>(zeros<int>(32)); }

__global__ void shifted(const float* x, float4* y) {
  y[threadIdx.x] = reinterpret_cast<const float4*>(x)[threadIdx.x];  // error: misaligned
}
CASE(misaligned_vector, memcheck) { shifted<<<1, 8>>>(zeros<float>(64) + 2, zeros<float4>(8)); }

struct Pair { double first, second; };
__global__ void pairs(const Pair* x, Pair* y) { y[threadIdx.x] = x[threadIdx.x]; }
CASE(right_struct_on_eight_bytes, memcheck) { pairs<<<1, 8>>>((Pair*)(zeros<double>(32) + 1), zeros<Pair>(8)); }

__global__ void nothing() {}
CASE(block_too_large, memcheck) {
  nothing<<<1, dim3(64, 32)>>>();  // error: bad-launch
}
CASE(empty_grid, memcheck) {
  nothing<<<0, 32>>>();  // error: bad-launch
}
CASE(too_much_shared, memcheck) {
  nothing<<<1, 32, 64 << 10>>>();  // error: bad-launch
}
CASE(copy_past_end, memcheck) {
  char host[256] = {};
  cudaMemcpy(zeros<char>(100), host, 256, cudaMemcpyHostToDevice);  // error: out-of-bounds
}
CASE(host_reads_device, none) {
  printf("%d\n", zeros<int>(4)[1]);  // error: out-of-bounds
}

__global__ void accumulate(int* total) {
  atomicAdd(total, 1);  // error: uninitialized
}
CASE(unzeroed_total, initcheck) { accumulate<<<1, 32>>>(unset<int>(1)); }

__global__ void second_half(const int* x, int* y) {
  y[threadIdx.x] = x[threadIdx.x];  // error: uninitialized
}
CASE(half_filled, initcheck) {
  int* x = unset<int>(64);
  cudaMemset(x, 0, 128);
  second_half<<<1, 64>>>(x, unset<int>(64));
}

__global__ void iota(int* x) { x[threadIdx.x] = threadIdx.x; }
CASE(right_filled_by_kernel, initcheck) {
  int *x = unset<int>(64), *y = unset<int>(64);
  iota<<<1, 64>>>(x);
  cudaMemcpy(y, x, 256, cudaMemcpyDeviceToDevice);
  guarded<<<1, 64>>>(y, 64);
  EXPECT(fetch(y + 63) == 64);
}

__global__ void stale_shared(int* x) {
  __shared__ int tile[64];
  if (blockIdx.x == 0 || threadIdx.x < 32) tile[threadIdx.x] = 1;
  __syncthreads();
  x[blockIdx.x * 64 + threadIdx.x] = tile[63 - threadIdx.x];  // error: uninitialized
}
CASE(unset_shared, initcheck) { stale_shared<<<9, 64>>>(unset<int>(9 * 64)); }

__global__ void tree(int* total) {
  __shared__ int part[128];
  part[threadIdx.x] = threadIdx.x;
  for (int step = 64; step > 0; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) part[threadIdx.x] += part[threadIdx.x + step];
  }
  if (threadIdx.x == 0) atomicAdd(total, part[0]);
}
CASE(right_tree, racecheck) {
  int* total = zeros<int>(1);
  tree<<<10, 128>>>(total);
  EXPECT(fetch(total) == 10 * 127 * 64);
}

__global__ void mirror(int* x) {
  __shared__ int tile[64];
  tile[threadIdx.x] = threadIdx.x;  // error: race
  x[threadIdx.x] = tile[63 - threadIdx.x];
}
CASE(missing_barrier, racecheck) { mirror<<<1, 64>>>(zeros<int>(64)); }

__global__ void refill(int* x, int rounds) {
  __shared__ int tile[64];
  int sum = 0;
  for (int round = 0; round < rounds; ++round) {
    tile[threadIdx.x] = round;  // error: race
    __syncthreads();
    sum += tile[63 - threadIdx.x];
  }
  x[threadIdx.x] = sum;
}
CASE(missing_second_barrier, racecheck) { refill<<<1, 64>>>(zeros<int>(64), 3); }

__global__ void same_slot(int* x) {
  __shared__ int slot;
  slot = threadIdx.x;  // error: race
  __syncthreads();
  x[threadIdx.x] = slot;
}
CASE(two_writers, racecheck) { same_slot<<<1, 64>>>(zeros<int>(64)); }

__global__ void same_value(int* x) {
  __shared__ int found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  if (threadIdx.x % 2) found = 1;  // warning: race
  __syncthreads();
  x[threadIdx.x] = found;
}
CASE(writers_that_agree, racecheck) { same_value<<<1, 64>>>(zeros<int>(64)); }

__global__ void bytes(char* x) {
  __shared__ char tile[64];
  tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  x[threadIdx.x] = tile[63 - threadIdx.x];
}
CASE(right_neighbouring_bytes, racecheck) { bytes<<<1, 64>>>(zeros<char>(64)); }

__global__ void warp_swap(int* x) {
  __shared__ int tile[64];
  tile[threadIdx.x] = threadIdx.x;
  __syncwarp(threadIdx.x % 32 < 16 ? 0x0000ffff : 0xffff0000);
  x[threadIdx.x] = tile[threadIdx.x ^ 15];
}
CASE(right_syncwarp, racecheck) { warp_swap<<<1, 64>>>(zeros<int>(64)); }

__global__ void across_warps(int* x) {
  __shared__ int tile[64];
  tile[threadIdx.x] = threadIdx.x;  // error: race
  __syncwarp();
  x[threadIdx.x] = tile[threadIdx.x ^ 32];
}
CASE(syncwarp_across_warps, racecheck) { across_warps<<<1, 64>>>(zeros<int>(64)); }

__global__ void in_step(int* total) {
  __shared__ int part[64];
  part[threadIdx.x] = threadIdx.x;
  __syncthreads();
  volatile int* v = part;
  if (threadIdx.x < 32)
    for (int step = 32; step > 0; step /= 2) v[threadIdx.x] += v[threadIdx.x + step];  // warning: race
  if (threadIdx.x == 0) *total = part[0];
}
CASE(volatile_warp_reduction, racecheck) {
  int* total = zeros<int>(1);
  in_step<<<1, 64>>>(total);
  EXPECT(fetch(total) == 63 * 32);
}

__global__ void histogram(int* counts) {
  __shared__ int bins[8];
  if (threadIdx.x < 8) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[threadIdx.x % 8], 1);
  __syncthreads();
  if (threadIdx.x < 8) atomicAdd(&counts[threadIdx.x], bins[threadIdx.x]);
}
CASE(right_histogram, racecheck) {
  int* counts = zeros<int>(8);
  histogram<<<6, 64>>>(counts);
  EXPECT(fetch(counts + 7) == 48);
}

__global__ void early_flush(int* counts) {
  __shared__ int bins[8];
  if (threadIdx.x < 8) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[threadIdx.x % 8], 1);  // error: race
  if (threadIdx.x < 8) atomicAdd(&counts[threadIdx.x], bins[threadIdx.x]);
}
CASE(histogram_flushed_early, racecheck) { early_flush<<<6, 64>>>(zeros<int>(8)); }

__global__ void plain_sum(int* total) {
  if (threadIdx.x == 0) *total += 1;  // error: race
}
CASE(global_race, racecheck) { plain_sum<<<8, 32>>>(zeros<int>(1)); }

__global__ void zero_inside(int* total) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *total = 0;  // error: race
  __syncthreads();
  atomicAdd(total, 1);
}
CASE(zeroed_by_first_block, none) { zero_inside<<<8, 32>>>(zeros<int>(1)); }

__global__ void last_block(int* parts, unsigned* ticket, int* total) {
  __shared__ bool is_last;
  if (threadIdx.x == 0) {
    parts[blockIdx.x] = blockIdx.x;
    __threadfence();
    is_last = atomicAdd(ticket, 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last) atomicAdd(total, parts[threadIdx.x]);
  if (is_last && threadIdx.x == 0) *ticket = 0;
}
CASE(right_last_block, racecheck) {
  int* total = zeros<int>(1);
  last_block<<<32, 32>>>(unset<int>(32), zeros<unsigned>(1), total);
  EXPECT(fetch(total) == 31 * 16);
}

__global__ void no_fence(int* data, int* flag) {
  if (blockIdx.x == 1) {
    data[0] = 7;
    atomicExch(flag, 1);
  } else {
    while (atomicAdd(flag, 0) == 0) {}
    data[1] = data[0];  // warning: race
  }
}
CASE(flag_without_fence, none) { no_fence<<<2, 1>>>(zeros<int>(2), zeros<int>(1)); }

__global__ void locked(int* lock, volatile int* total, float* largest) {
  while (atomicCAS(lock, 0, 1) != 0) {}
  __threadfence();
  *total = *total + 1;
  __threadfence();
  atomicExch(lock, 0);
  int* bits = reinterpret_cast<int*>(largest);
  for (int seen = *bits, assumed = -1; seen != assumed;)
    assumed = seen, seen = atomicCAS(bits, assumed, __float_as_int(fmaxf(__int_as_float(assumed), threadIdx.x)));
}
CASE(right_lock_and_swap_loop, racecheck) {
  int* total = zeros<int>(1);
  float* largest = zeros<float>(1);
  locked<<<5, 8>>>(zeros<int>(1), total, largest);
  EXPECT(fetch(total) == 40 && fetch(largest) == 7);
}

// Every block waits for all the others, and its shared memory has to survive that.
__global__ void rendezvous(int* values, int* arrived, int* sums) {
  __shared__ int mine;
  if (threadIdx.x == 0) {
    values[blockIdx.x] = mine = blockIdx.x;
    __threadfence();
    atomicAdd(arrived, 1);
    while (*(volatile int*)arrived < gridDim.x) {}
    __threadfence();
  }
  __syncthreads();
  if (threadIdx.x == 1) sums[blockIdx.x] = mine + values[gridDim.x - 1 - blockIdx.x];
}
CASE(right_grid_barrier, memcheck) {
  int* sums = unset<int>(20);
  rendezvous<<<20, 32>>>(unset<int>(20), zeros<int>(1), sums);
  EXPECT(download(sums, 20) == std::vector<int>(20, 19));
}

__global__ void early_return(int* x, int n) {
  __shared__ int tile[64];
  if (threadIdx.x >= n) return;
  tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  x[threadIdx.x] = tile[n - 1 - threadIdx.x];
}
CASE(right_return_before_barrier, synccheck) { early_return<<<1, 64>>>(zeros<int>(64), 40); }

__global__ void conditional_barrier(int* x) {
  if (threadIdx.x < 16) __syncthreads();  // error: barrier
  x[threadIdx.x] = 1;
}
CASE(barrier_in_condition, synccheck) { conditional_barrier<<<1, 64>>>(zeros<int>(64)); }

__global__ void two_barriers(int* x) {
  if (threadIdx.x % 2 == 0) {
    x[threadIdx.x] = 1;
    __syncthreads();
    x[threadIdx.x + 64] = 2;
  } else {
    __syncthreads();  // error: barrier
    atomicAdd(x + 128, 1);
  }
}
CASE(barrier_in_each_branch, none) { two_barriers<<<1, 64>>>(zeros<int>(129)); }

__global__ void outside_mask(int* x) {
  if (threadIdx.x <= 16) __syncwarp(0xffff);  // error: barrier
  x[threadIdx.x] = 1;
}
CASE(lane_outside_mask, synccheck) { outside_mask<<<1, 32>>>(zeros<int>(32)); }

__global__ void crossed(int* x) {
  if (threadIdx.x < 16) x[threadIdx.x] = __shfl_sync(~0u, 1, 0);  // error: barrier
  __syncthreads();
}
CASE(shuffle_deadlock, none) { crossed<<<1, 32>>>(zeros<int>(32)); }

__global__ void for_ever(volatile int* flag) {
  while (*flag == 0) {}  // error: barrier
}
CASE(spin_deadlock, none) { for_ever<<<2, 32>>>(zeros<int>(1)); }

__global__ void absent_lane(int* x) {
  if (threadIdx.x >= 20) return;
  x[threadIdx.x] = __shfl_down_sync(~0u, 1, 16);  // warning: uninitialized
}
CASE(shuffle_from_returned_lane, none) { absent_lane<<<1, 32>>>(zeros<int>(32)); }

__global__ void asserting(int n) {
  assert(threadIdx.x < n);  // error: assertion
}
CASE(failed_assert, none) {
  asserting<<<1, 32>>>(31);
  EXPECT(cudaDeviceSynchronize() == cudaErrorAssert);
}

int main(int count, char** arguments) {
  cases.at(arguments[1])();
  cudaDeviceReset();  // It waits, and frees what the case has allocated.
  return failures != 0;
}
