// Each macro switches on one line that must be refused, with the words of the comment beside it.
__global__ void fine() { asm volatile("" ::: "memory"); }
int main() { fine<<<1, 1>>>(); }

#ifdef UNDECLARED  // undeclared
__global__ void k() { int x = undeclared; }
#endif
#ifdef NO_HEADER  // absent.h
#include "absent.h"
#endif
#ifdef HELPER  // nothing defines cudaCheckError
void f() { cudaCheckError(); }
#endif
#ifdef INITIALIZER  // cannot have an initializer
__global__ void k() { __shared__ int x = 0; }
#endif
#ifdef CHEVRONS  // a launch is written
void f() { fine<<<1, 1>>(); }
#endif
#ifdef BRACE  // this { has no partner
__global__ void k() { if (1) {
#endif
#ifdef BRACKET  // this [ has no partner
__global__ void k(int* x) { x[0 = 1;
}
#endif
