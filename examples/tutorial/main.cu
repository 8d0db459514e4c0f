// A whole program around tiled.cu, for `opkiln run`. It transposes one matrix and checks it.
#include <cstdio>

#include "tiled.cu"

int main() {
  constexpr int rows = 256, cols = 512;
  float *input, *output;
  cudaMallocManaged(&input, rows * cols * sizeof(float));
  cudaMallocManaged(&output, rows * cols * sizeof(float));
  for (int i = 0; i < rows * cols; ++i) input[i] = i;

  solve(input, output, rows, cols);
  cudaDeviceSynchronize();

  int wrong = 0;
  for (int i = 0; i < rows * cols; ++i) {
    int row = i / cols, col = i % cols;
    wrong += output[col * rows + row] != input[i];
  }
  cudaFree(input), cudaFree(output);
  printf("%d wrong elements\n", wrong);
  return wrong != 0;
}
