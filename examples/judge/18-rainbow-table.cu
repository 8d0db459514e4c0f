// All R rounds stay in a register, so this kernel waits for arithmetic and not for memory.
#include <cuda_runtime.h>

__global__ void hash(const int* input, unsigned* output, int N, int R) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N) return;
  unsigned value = input[i];
  for (int round = 0; round < R; ++round) {
    unsigned hashed = 2166136261u;
    for (int shift = 0; shift < 32; shift += 8)
      hashed = (hashed ^ (value >> shift & 255)) * 16777619u;
    value = hashed;
  }
  output[i] = value;
}

extern "C" void solve(const int* input, unsigned int* output, int N, int R) {
  hash<<<(N + 255) / 256, 256>>>(input, output, N, R);
}
