// Several host threads launch at once.
#include <thread>
#include <vector>
__global__ void count(int* x) { __syncthreads(); atomicAdd(x, 1); }
int main() {
  std::vector<int> totals(4);
  std::vector<std::thread> threads;
  for (int& total : totals) threads.emplace_back([&total] {
    int* x;
    cudaMalloc(&x, 4);
    cudaMemset(x, 0, 4);
    for (int i = 0; i < 50; ++i) count<<<4, 64>>>(x);
    cudaMemcpy(&total, x, 4, cudaMemcpyDeviceToHost);
    cudaFree(x);
  });
  for (auto& thread : threads) thread.join();
  return totals != std::vector<int>(4, 50 * 256);
}
