// What the test programs share. They run in the simulator and on a GPU, and print the same.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

inline int checks = 0, failures = 0;

#define EXPECT(...) \
  (++checks, (__VA_ARGS__) ? 0 : (++failures, printf("line %d fails: %s\n", __LINE__, #__VA_ARGS__)))

inline int finish() {
  EXPECT(cudaDeviceSynchronize() == cudaSuccess && cudaGetLastError() == cudaSuccess);
  printf("%d checks, %d failed\n", checks, failures);
  cudaDeviceReset();  // It frees what the tests have allocated.
  return failures != 0;
}

template <class T>
T* unset(size_t count) {
  T* device;
  cudaMalloc(&device, count * sizeof(T));
  return device;
}

template <class T>
T* zeros(size_t count) {
  T* device = unset<T>(count);
  cudaMemset(device, 0, count * sizeof(T));
  return device;
}

template <class T>
T* upload(const std::vector<T>& host) {
  T* device = unset<T>(host.size());
  cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice);
  return device;
}

template <class T>
std::vector<T> download(const T* device, size_t count) {
  std::vector<T> host(count);
  cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost);
  return host;
}

template <class T>
T fetch(const T* device) { return download(device, 1)[0]; }

// A device-side check leaves the number of its line here if it fails.
__device__ int failed_line;
#define REQUIRE(...) ((__VA_ARGS__) ? 0 : atomicMax(&failed_line, __LINE__))

inline bool device_agrees() {
  int line = -1, none = 0;
  cudaMemcpyFromSymbol(&line, failed_line, sizeof line);
  cudaMemcpyToSymbol(failed_line, &none, sizeof none);
  if (line) printf("line %d fails on the device\n", line);
  return line == 0;
}
