#pragma once
// 中文注释
#define SIZE \
  4
__global__ void fill(int* x) { x[threadIdx.x] = SIZE; }
inline void launch(int* x, int n) { fill<<<1, n>>>(x); }
