// The workloads of simulator_speed.py. Given a name and a size, prints seconds and peak bytes.
#include <chrono>
#include <cstdio>
#include <fstream>
#include <map>
#include <string>

constexpr int kThreads = 256, kTile = 16;

__global__ void add(const float* a, const float* b, float* c, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) c[i] = a[i] + b[i];
}

__global__ void tree(const float* a, const float*, float* c, int n) {
  __shared__ float part[kThreads];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  part[t] = i < n ? a[i] : 0;
  __syncthreads();
  for (int step = blockDim.x / 2; step > 0; step /= 2) {
    if (t < step) part[t] += part[t + step];
    __syncthreads();
  }
  if (t == 0) c[blockIdx.x] = part[0];
}

__global__ void shuffle(const float* a, const float*, float* c, int) {
  float value = a[blockIdx.x * blockDim.x + threadIdx.x];
  for (int step = 16; step > 0; step /= 2) value += __shfl_down_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) atomicAdd(c, value);
}

// Both products are 256 x 256 x 256.
__global__ void naive_matmul(const float* a, const float* b, float* c, int) {
  float sum = 0;
  for (int k = 0; k < 256; ++k) sum += a[blockIdx.x * 256 + k] * b[k * 256 + threadIdx.x];
  c[blockIdx.x * 256 + threadIdx.x] = sum;
}

__global__ void tiled_matmul(const float* a, const float* b, float* c, int) {
  __shared__ float tile_a[kTile][kTile], tile_b[kTile][kTile];
  int x = threadIdx.x % kTile, y = threadIdx.x / kTile;
  int row = blockIdx.x / 16 * kTile + y, column = blockIdx.x % 16 * kTile + x;
  float sum = 0;
  for (int first = 0; first < 256; first += kTile) {
    tile_a[y][x] = a[row * 256 + first + x];
    tile_b[y][x] = b[(first + y) * 256 + column];
    __syncthreads();
    for (int k = 0; k < kTile; ++k) sum += tile_a[y][k] * tile_b[k][x];
    __syncthreads();
  }
  c[row * 256 + column] = sum;
}

long peak_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  return status >> word, std::stol(word) * 1024;
}

int main(int, char** arguments) {
  std::map<std::string, decltype(&add)> kernels = {{"add", add},
                                                   {"tree", tree},
                                                   {"shuffle", shuffle},
                                                   {"naive_matmul", naive_matmul},
                                                   {"tiled_matmul", tiled_matmul}};
  auto kernel = kernels.at(arguments[1]);
  int n = std::stoi(arguments[2]);
  float* buffers[3];
  for (float*& buffer : buffers) cudaMalloc(&buffer, 4 * n), cudaMemset(buffer, 0, 4 * n);
  auto start = std::chrono::steady_clock::now();  // Events would give the estimate for a GPU.
  kernel<<<n / kThreads, kThreads>>>(buffers[0], buffers[1], buffers[2], n);
  cudaDeviceSynchronize();
  std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  printf("%g %ld\n", seconds.count(), peak_bytes());
}
