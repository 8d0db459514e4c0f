#include "my kernels.CUH"
#include "my kernels.CUH"
int main(int, char** arguments) {
  int* x;
  cudaMallocManaged(&x, 4 * SIZE);
  launch(x, atoi(arguments[1]));
  cudaDeviceSynchronize();
  printf("结果 %d\n", x[0]);
  cudaFree(x);
}
