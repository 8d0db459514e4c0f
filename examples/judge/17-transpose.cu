// A tile turns round in shared memory, so that both the loads and the stores run along rows. Its
// extra column puts the elements of a column in different banks.
#include <cuda_runtime.h>

constexpr int kTile = 32, kRows = 8;

__global__ void transpose(const float* input, float* output, int rows, int cols) {
  __shared__ float tile[kTile][kTile + 1];
  int top = blockIdx.y * kTile, left = blockIdx.x * kTile, lane = threadIdx.x;
  for (int i = threadIdx.y; i < kTile; i += kRows)
    if (top + i < rows && left + lane < cols) tile[i][lane] = input[(top + i) * cols + left + lane];
  __syncthreads();
  for (int i = threadIdx.y; i < kTile; i += kRows)
    if (left + i < cols && top + lane < rows)
      output[(left + i) * rows + top + lane] = tile[lane][i];
}

extern "C" void solve(const float* input, float* output, int rows, int cols) {
  dim3 blocks((cols + kTile - 1) / kTile, (rows + kTile - 1) / kTile);
  transpose<<<blocks, dim3(kTile, kRows)>>>(input, output, rows, cols);
}
