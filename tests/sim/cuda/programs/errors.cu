// The error that each bad call leaves behind.
#include "testing.h"

__global__ void nothing() {}
__global__ void __launch_bounds__(64) bounded() {}
__global__ void trapping() { __trap(); }
__global__ void with_static(int* x) {
  __shared__ int tile[8192];
  tile[threadIdx.x] = 1;
  __syncthreads();
  *x = tile[*x];
}
__constant__ int table[4];

#define SHOW(...) (__VA_ARGS__, printf("%s: %s\n", #__VA_ARGS__, cudaGetErrorName(cudaGetLastError())))

int main() {
  int *x = zeros<int>(1), host[8] = {};
  SHOW(nothing<<<1, 1024>>>());
  SHOW(nothing<<<1, 1025>>>());
  SHOW(nothing<<<1, dim3(1, 1, 65)>>>());
  SHOW(nothing<<<0, 1>>>());
  SHOW(nothing<<<dim3(1, 65536), 1>>>());
  SHOW(nothing<<<1, 1, 49152>>>());
  SHOW(nothing<<<1, 1, 49153>>>());
  SHOW(with_static<<<1, 1, 16384>>>(x));
  SHOW(with_static<<<1, 1, 16385>>>(x));
  SHOW(bounded<<<1, 65>>>());
  SHOW(cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 20));
  SHOW(cudaMemcpyToSymbol(table, host, sizeof host));
  SHOW(cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(host, x, 4, cudaMemcpyHostToDevice));
  SHOW(cudaMemcpy(x, x, 4, cudaMemcpyHostToDevice));
  SHOW(cudaFree(host));
  SHOW(cudaSetDevice(99));
  SHOW(trapping<<<1, 1>>>(), cudaDeviceSynchronize());
  SHOW(cudaMemset(x, 0, 4));
}
