// The first CUDA program: one thread for each element.
//
//   opkiln run vector_add.cu
//   opkiln run vector_add.cu -D GUARDED=0     # the last block runs off the end
#include <cstdio>
#include <vector>

#define COUNT 100000
#define THREADS 256
#define GUARDED 1

__global__ void add(const float* a, const float* b, float* sum, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (GUARDED && i >= n) return;
  sum[i] = a[i] + b[i];
}

int main() {
  std::vector<float> a(COUNT), b(COUNT), sum(COUNT);
  for (int i = 0; i < COUNT; ++i) a[i] = i % 1000, b[i] = 0.5f;

  size_t bytes = COUNT * sizeof(float);
  float *device_a, *device_b, *device_sum;
  cudaMalloc(&device_a, bytes);
  cudaMalloc(&device_b, bytes);
  cudaMalloc(&device_sum, bytes);
  cudaMemcpy(device_a, a.data(), bytes, cudaMemcpyHostToDevice);
  cudaMemcpy(device_b, b.data(), bytes, cudaMemcpyHostToDevice);

  add<<<(COUNT + THREADS - 1) / THREADS, THREADS>>>(device_a, device_b, device_sum, COUNT);

  if (cudaError_t error = cudaMemcpy(sum.data(), device_sum, bytes, cudaMemcpyDeviceToHost)) {
    printf("CUDA error: %s\n", cudaGetErrorString(error));
    return 1;
  }
  cudaFree(device_a), cudaFree(device_b), cudaFree(device_sum);
  int wrong = 0;
  for (int i = 0; i < COUNT; ++i) wrong += sum[i] != a[i] + b[i];
  printf("%d sums, %d wrong\n", COUNT, wrong);
  return wrong != 0;
}
