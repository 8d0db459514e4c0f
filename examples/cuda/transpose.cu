// Three transposes that give the same result and move memory very differently.
//
//   opkiln run transpose.cu --counters
#include <cstdio>
#include <initializer_list>

constexpr int kSide = 256, kTile = 32;

// Neighbouring threads write a whole row apart: 32 sectors for each request, where 4 would do.
__global__ void transpose_direct(const float* x, float* y) {
  int row = blockIdx.y * kTile + threadIdx.y, column = blockIdx.x * kTile + threadIdx.x;
  y[column * kSide + row] = x[row * kSide + column];
}

// The tile turns in shared memory, so both sides move whole rows.
template <int kPitch>
__device__ void through_tile(const float* x, float* y) {
  __shared__ float tile[kTile][kPitch];
  int top = blockIdx.y * kTile, left = blockIdx.x * kTile;
  tile[threadIdx.y][threadIdx.x] = x[(top + threadIdx.y) * kSide + left + threadIdx.x];
  __syncthreads();
  y[(left + threadIdx.y) * kSide + top + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}

// A column of the tile lies in one bank, and is read in 32 passes.
__global__ void transpose_conflicted(const float* x, float* y) { through_tile<kTile>(x, y); }

// One more float in each row spreads a column over all 32 banks.
__global__ void transpose_padded(const float* x, float* y) { through_tile<kTile + 1>(x, y); }

int main() {
  float *x, *y;
  cudaMallocManaged(&x, kSide * kSide * sizeof(float));
  cudaMallocManaged(&y, kSide * kSide * sizeof(float));
  int wrong = 0;
  for (auto kernel : {transpose_direct, transpose_conflicted, transpose_padded}) {
    for (int i = 0; i < kSide * kSide; ++i) x[i] = i, y[i] = -1;
    kernel<<<dim3(kSide / kTile, kSide / kTile), dim3(kTile, kTile)>>>(x, y);
    cudaDeviceSynchronize();
    for (int i = 0; i < kSide * kSide; ++i) wrong += y[i] != x[i % kSide * kSide + i / kSide];
  }
  cudaFree(x), cudaFree(y);
  printf("3 transposes, %d wrong elements\n", wrong);
  return wrong != 0;
}
