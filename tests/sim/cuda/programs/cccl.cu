// CUB, Thrust and libcu++, from NVIDIA's own headers.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sequence.h>

#include <cub/block/block_scan.cuh>
#include <cuda/atomic>

#include "testing.h"

__global__ void scan(int* total) {
  using Scan = cub::BlockScan<int, 128>;
  __shared__ Scan::TempStorage storage;
  int sum;
  Scan(storage).InclusiveSum(int(threadIdx.x), sum);
  REQUIRE(sum == threadIdx.x * (threadIdx.x + 1) / 2);
  cuda::atomic_ref<int, cuda::thread_scope_device>(*total).fetch_add(1);
}

int main() {
  int* total = zeros<int>(1);
  scan<<<2, 128>>>(total);
  EXPECT(device_agrees() && fetch(total) == 256);
  {
    thrust::device_vector<int> numbers(10000);
    thrust::sequence(numbers.begin(), numbers.end());
    EXPECT(thrust::reduce(numbers.begin(), numbers.end()) == 10000 * 9999 / 2);
    thrust::inclusive_scan(numbers.begin(), numbers.end(), numbers.begin());
    EXPECT(numbers.back() == 10000 * 9999 / 2);
  }
  return finish();
}
