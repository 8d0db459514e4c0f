// The bad access is inside a function of the C++ library.
#include <algorithm>
__global__ void k(int* x) {
  std::swap(x[0], x[4]);
}
int main() { int* x; cudaMallocManaged(&x, 16); k<<<1, 1>>>(x); }
