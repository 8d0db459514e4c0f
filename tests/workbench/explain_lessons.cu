// Each pair of kernels teaches one lesson. test_explain_lessons.py finds lines by their comments.
#include <cstdio>

#define PAD 0
constexpr int kCount = 1 << 17, kSide = 256, kTile = 32;

__device__ int global_id() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void every_other(const float4* x, float4* y) {
  y[global_id()] = x[4 * global_id()];  // every_other
}
__global__ void dense(const float4* x, float4* y) { y[global_id()] = x[global_id()]; }

template <int kRun>
__device__ void branch(float* y) {
  float v = global_id();
  if (threadIdx.x / kRun % 2) {
    for (int i = 0; i < 20; ++i) v = sinf(v);  // by_lane
    y[global_id()] = v;
  } else {
    for (int i = 0; i < 10; ++i) v = cosf(v);
    y[global_id()] = -v;
  }
}
__global__ void by_lane(float* y) { branch<1>(y); }
__global__ void by_warp(float* y) { branch<32>(y); }

__device__ float total;
__global__ void each_thread() {
  atomicAdd(&total, 1.f);  // each_thread
}
__global__ void each_block() {
  if (threadIdx.x == 0) atomicAdd(&total, 1.f);
}

__global__ void direct(const float* x, float* y) {
  int column = blockIdx.x * kTile + threadIdx.x, row = blockIdx.y * kTile + threadIdx.y;
  y[column * kSide + row] = x[row * kSide + column];  // direct
}
__global__ void tiled(const float* x, float* y) {
  __shared__ float tile[kTile][kTile + PAD];
  int i = threadIdx.x, j = threadIdx.y, left = blockIdx.x * kTile, top = blockIdx.y * kTile;
  tile[j][i] = x[(top + j) * kSide + left + i];
  __syncthreads();
  y[(left + j) * kSide + top + i] = tile[i][j];  // tiled
}

__global__ void within_a_row(float* y) {
  __shared__ float rows[8][128 + PAD * 4];
  auto place = [](int i) { return i + PAD * i / 32; };
  float sum = 0;
  for (int r = 0; r < 8; ++r) rows[r][place(threadIdx.x)] = r;
  __syncthreads();
  for (int r = 0; r < 8; ++r) sum += rows[r][place(threadIdx.x % 32 * 4)];  // within_a_row
  y[global_id()] = sum;
}

int main() {
  float4 *x, *y;
  cudaMalloc(&x, 64 * kCount), cudaMalloc(&y, 16 * kCount), cudaMemset(x, 0, 64 * kCount);
  float *in = &x->x, *out = &y->x, milliseconds;
  every_other<<<kCount / 256, 256>>>(x, y);
  dense<<<kCount / 256, 256>>>(x, y);
  by_lane<<<128, 256>>>(out);
  by_warp<<<128, 256>>>(out);
  each_thread<<<64, 256>>>();
  each_block<<<64, 256>>>();
  within_a_row<<<256, 128>>>(out);

  cudaEvent_t start, end;
  cudaEventCreate(&start), cudaEventCreate(&end);
  const dim3 grid(kSide / kTile, kSide / kTile), block(kTile, kTile);
  for (int round = 0; round < 10; ++round) {
    cudaEventRecord(start);
    (round % 2 ? tiled : direct)<<<grid, block>>>(in, out);
    cudaEventRecord(end);
    cudaEventSynchronize(end);
    cudaEventElapsedTime(&milliseconds, start, end);
    if (round >= 8) printf("%f\n", 1000 * milliseconds);
  }
  for (int round = 0; round < 10; ++round) {
    each_block<<<64, 256>>>();
    cudaDeviceSynchronize();  // needless
  }
  cudaFree(x), cudaFree(y);
}
