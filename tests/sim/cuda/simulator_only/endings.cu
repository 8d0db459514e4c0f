// Ways for a program to end badly. The first letter of the argument picks one.
__global__ void loop(int* x) { for (int i = 0; ; i += 2) atomicMax(x, i); }
__global__ void divide(int* x) { *x = 7 / *x; }
__device__ int deep(int* x) { volatile int pad[64] = {*x}; return deep(x) + pad[0]; }
__global__ void recurse(int* x) { *x = deep(x); }
__global__ void nest(int* x) { nest<<<1, 1>>>(x); }
int main(int, char** arguments) {
  int* x;
  cudaMallocManaged(&x, 4);
  puts("started");
  switch (*arguments[1]) {
    case 'l': loop<<<1, 1>>>(x); break;
    case 'd': divide<<<1, 1>>>(x); break;
    case 'r': recurse<<<1, 1>>>(x); break;
    case 'n': nest<<<1, 1>>>(x); break;
    case 's': return *(int*)(size_t)*x;
    case 'f': while (true) puts("flood");
    case 'm': while (true) *x += (size_t)memset(malloc(1 << 20), 1, 1 << 20);
    case 'e': return 3;
  }
}
