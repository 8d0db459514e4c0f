// Launches in every form, shared memory, variables, printf and the device heap.
#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <memory>

#include "testing.h"

__global__ void put(int* x, int value = 5) { *x = value; }
__global__ void put(float* x, float value) { *x = value; }
template <class T, int kValue> __global__ void put_constant(T* x) { *x = kValue; }
template <class T> __global__ void put_deduced(T* x, T value) { *x = value; }
template <class T> struct Box { T value; };
template <class B> __global__ void unbox(int* x, B box) { *x = box.value; }
__global__ void is_null(int* x, const int* other, int2 pair) { *x = (other == nullptr) + pair.y; }
namespace outer::inner { static __global__ void put_nine(int* x) { *x = 9; } }
extern "C" __global__ void __launch_bounds__(64, 2) bounded(int* x);
extern "C" __global__ void __launch_bounds__(64, 2) bounded(int* x) { atomicAdd(x, 1); }
#define LAUNCH(kernel, ...) kernel<<<1, 1>>>(__VA_ARGS__)
template <int kValue> void launch_from_template(int* x) { return put_constant<int, kValue><<<1, 1>>>(x); }

void launches() {
  int* x = zeros<int>(1);
  float* y = zeros<float>(1);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  put<<<1, 1>>>(x);
  EXPECT(fetch(x) == 5);
  put<<<dim3(1, 1), dim3(1), 0, stream>>>(y, 2);
  EXPECT(fetch(y) == 2);
  put_constant<int, 1 << 3><<<(4 >> 2), 2 > 1>>>(x);
  EXPECT(fetch(x) == 8);
  put_deduced
      << <1,  // as some editors space it
          1 >> > (
          x, 11);
  EXPECT(fetch(x) == 11);
  if (fetch(x)) unbox<Box<int>><<<1, 1>>>(x, {12});
  EXPECT(fetch(x) == 12);
  is_null<<<1, 1>>>(x, NULL, {1, 2});
  EXPECT(fetch(x) == 3);
  if (!x) put<<<1, 1>>>(x); else ::outer::inner::put_nine<<<1, 1>>>(x);
  EXPECT(fetch(x) == 9);
  LAUNCH(put, x, 13);
  EXPECT(fetch(x) == 13);
  void (*table[])(int*) = {put_constant<int, 14>, put_constant<int, 15>};
  table[1]<<<1, 1>>>(x);
  EXPECT(fetch(x) == 15);
  if (x) (*table[0])<<<1, 1>>>(x);
  EXPECT(fetch(x) == 14);
  launch_from_template<0>(x);
  bounded<<<2, 64>>>(x);
  EXPECT(fetch(x) == 128);
  EXPECT(strlen("k<<<1, 1>>>() __shared__") == 24);
}

__global__ void coordinates(int* visits, int own) {
  int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  own += thread;  // a parameter is each thread's own
  __syncthreads();
  visits[block * 30 + thread] += own - thread;
}

__shared__ int at_file_scope[32];
extern __shared__ __align__(16) unsigned char raw[];

template <class T>
__global__ void shared_forms(T* out) {
  extern __shared__ int ints[];
  static __shared__ T tile[4][8], single;
  alignas(16) __shared__ Box<T> boxes[32];
  int t = threadIdx.x;
  ints[t] = at_file_scope[t] = t + blockIdx.x;
  tile[t / 8][t % 8] = boxes[t].value = t;
  if (t == 0) single = 100;
  __syncthreads();
  auto read = [&](int i) { return reinterpret_cast<int*>(raw)[i] + at_file_scope[i]; };
  out[blockIdx.x * 32 + t] = read(31 - t) + tile[0][1] + boxes[2].value + single;
}

__global__ void large_shared(int* x, int count) {
  extern __shared__ int big[];
  big[count - 1 - threadIdx.x] = threadIdx.x;
  __syncthreads();
  if (threadIdx.x == 0) *x = big[count - 32];
}

__constant__ float weights[4];
__constant__ int initialized[2] = {3, 4};
__device__ int counter = 10;
__managed__ int shared_with_host;
__host__ __device__ int factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

__global__ void variables() {
  atomicAdd(&counter, weights[threadIdx.x] * initialized[1]);
  if (threadIdx.x == 0) shared_with_host = factorial(initialized[0] + 1);
}

__global__ void heap() {
  int* first = static_cast<int*>(malloc(8));
  int* second = new int[2];
  memset(first, 0, 8);
  memcpy(second, first, 8);
  REQUIRE(second[1] == 0);
  free(first);
  delete[] second;
}

__global__ void speak() { printf("%s: lane %d says %s\n", __func__, threadIdx.x, threadIdx.x ? "world" : "hello"); }

int main() {
  launches();

  int* visits = zeros<int>(24 * 30);
  coordinates<<<dim3(2, 3, 4), dim3(5, 3, 2)>>>(visits, 7);
  EXPECT(download(visits, 24 * 30) == std::vector<int>(24 * 30, 7));

  double* out = unset<double>(6 * 32);
  shared_forms<<<6, 32, 128>>>(out);
  EXPECT(fetch(out + 5 * 32 + 1) == 2 * (30 + 5) + 1 + 2 + 100);
  EXPECT(cudaFuncSetAttribute(large_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 99 << 10) == cudaSuccess);
  large_shared<<<1, 32, 99 << 10>>>(visits, 99 << 8);
  EXPECT(fetch(visits) == 31);

  auto total = std::make_shared<int>();
  float given[] = {1, 2, 3, 4};
  cudaMemcpyToSymbol(weights, given, sizeof given);
  variables<<<1, 4>>>();
  cudaMemcpyFromSymbol(total.get(), counter, sizeof(int));
  EXPECT(*total == 50 && shared_with_host == 24);

  heap<<<2, 4>>>();
  EXPECT(device_agrees());

  speak<<<1, 2>>>();
  printf("the host speaks first\n");
  return finish();
}
