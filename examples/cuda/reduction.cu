// A sum: each block folds its part in shared memory, and adds it to the total with one atomic.
//
//   opkiln run reduction.cu
//   opkiln run reduction.cu -D BARRIER=0      # a race, which a GPU may hide for a long time
#include <cstdio>
#include <vector>

#define COUNT 100000
#define THREADS 256
#define BARRIER 1

__global__ void sum(const int* x, int* total, int n) {
  __shared__ int part[THREADS];
  int t = threadIdx.x, i = blockIdx.x * THREADS + t;
  part[t] = i < n ? x[i] : 0;
  __syncthreads();
  for (int step = THREADS / 2; step > 0; step /= 2) {
    if (t < step) part[t] += part[t + step];
    if (BARRIER) __syncthreads();
  }
  if (t == 0) atomicAdd(total, part[0]);
}

int main() {
  std::vector<int> x(COUNT);
  int expected = 0, total = 0;
  for (int i = 0; i < COUNT; ++i) expected += x[i] = i % 7;

  int *device_x, *device_total;
  cudaMalloc(&device_x, COUNT * sizeof(int));
  cudaMalloc(&device_total, sizeof(int));
  cudaMemcpy(device_x, x.data(), COUNT * sizeof(int), cudaMemcpyHostToDevice);
  cudaMemset(device_total, 0, sizeof(int));

  sum<<<(COUNT + THREADS - 1) / THREADS, THREADS>>>(device_x, device_total, COUNT);

  cudaMemcpy(&total, device_total, sizeof(int), cudaMemcpyDeviceToHost);
  cudaFree(device_x), cudaFree(device_total);
  printf("total %d, expected %d\n", total, expected);
  return total != expected;
}
