// Three things that work on a GPU, and are probably not what was meant.
__global__ void k(int* x, int i) {
  int local[2][2] = {{1, 2}, {3, 4}};
  x[0] = local[0][i];
}
int main() {
  int *x, host[2];
  cudaMalloc(&x, 8);
  k<<<1, 1>>>(x, 2);
  cudaMemcpy(host, x, 8, cudaMemcpyDeviceToHost);
}
