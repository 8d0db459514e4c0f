// One thread owns both ends of a pair, so there are threads for only half of the array.
#include <cuda_runtime.h>

__global__ void reverse(float* x, int N) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N / 2) return;
  float front = x[i];
  x[i] = x[N - 1 - i];
  x[N - 1 - i] = front;
}

extern "C" void solve(float* input, int N) {
  if (N > 1) reverse<<<(N / 2 + 255) / 256, 256>>>(input, N);
}
