// The runtime API: memory, symbols, streams, events, errors and the device's limits.
#include "testing.h"

__global__ void increment(int* x) { ++x[threadIdx.x]; }
__device__ int table[4];

void memory() {
  int *managed, *pinned, *pitched;
  cudaMallocManaged(&managed, 16);
  cudaMallocHost(&pinned, 16);
  for (int i = 0; i < 4; ++i) managed[i] = pinned[i] = i;
  increment<<<1, 4>>>(managed);
  increment<<<1, 4>>>(pinned);
  cudaDeviceSynchronize();
  EXPECT(managed[3] == 4 && pinned[0] == 1);

  size_t pitch, size;
  int back[4] = {};
  cudaMallocPitch(&pitched, &pitch, 8, 2);
  cudaMemcpy2D(pitched, pitch, pinned, 8, 8, 2, cudaMemcpyHostToDevice);
  cudaMemset2D(pitched, pitch, 0, 4, 2);
  cudaMemcpy2D(back, 8, pitched, pitch, 8, 2, cudaMemcpyDefault);
  EXPECT(pitch >= 8 && back[0] == 0 && back[1] == 2 && back[2] == 0 && back[3] == 4);

  void* address;
  cudaMemcpyToSymbol(table, pinned, 8, 8);
  cudaGetSymbolAddress(&address, table);
  cudaGetSymbolSize(&size, table);
  EXPECT(size == 16 && download((int*)address, 4) == std::vector<int>{0, 0, 1, 2});
  EXPECT(!cudaFree(managed) && !cudaFreeHost(pinned) && !cudaFree(pitched) && !cudaFree(nullptr));

  EXPECT(cudaMalloc(&address, size_t(1) << 50) == cudaErrorMemoryAllocation);
  EXPECT(cudaPeekAtLastError() == cudaErrorMemoryAllocation && cudaGetLastError() == cudaErrorMemoryAllocation);
  EXPECT(cudaGetLastError() == cudaSuccess);
}

void streams() {
  cudaStream_t first, second;
  cudaEvent_t start, done;
  cudaStreamCreate(&first);
  cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
  cudaEventCreate(&start);
  cudaEventCreate(&done);
  int *x, result = 0;
  float milliseconds = -1;
  cudaMallocAsync(&x, 4, first);
  cudaEventRecord(start, first);
  cudaMemsetAsync(x, 0, 4, first);
  increment<<<1, 1, 0, first>>>(x);
  cudaEventRecord(done, first);
  cudaStreamWaitEvent(second, done);
  increment<<<1, 1, 0, second>>>(x);
  cudaMemcpyAsync(&result, x, 4, cudaMemcpyDeviceToHost, second);
  cudaLaunchHostFunc(second, [](void* value) { *static_cast<int*>(value) *= 10; }, &result);
  cudaStreamSynchronize(second);
  EXPECT(first != second && result == 20);
  EXPECT(cudaEventElapsedTime(&milliseconds, start, done) == cudaSuccess && milliseconds > 0);
  EXPECT(!cudaEventDestroy(start) && !cudaStreamDestroy(first));
}

int main() {
  memory();
  streams();
  cudaDeviceProp p;
  int warp, blocks;
  cudaGetDeviceProperties(&p, 0);
  cudaDeviceGetAttribute(&warp, cudaDevAttrWarpSize, 0);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, increment, 256, 0);
  EXPECT(p.major >= 8 && warp == 32 && blocks == p.maxThreadsPerMultiProcessor / 256);
  printf("block %d (%d, %d, %d), grid (%d, %d, %d), shared %zu\n", p.maxThreadsPerBlock, p.maxThreadsDim[0], p.maxThreadsDim[1],
         p.maxThreadsDim[2], p.maxGridSize[0], p.maxGridSize[1], p.maxGridSize[2], p.sharedMemPerBlock);
  for (int code : {0, 1, 2, 9, 13, 700, 710, 716, 719})
    printf("%s: %s\n", cudaGetErrorName(cudaError_t(code)), cudaGetErrorString(cudaError_t(code)));
  return finish();
}
