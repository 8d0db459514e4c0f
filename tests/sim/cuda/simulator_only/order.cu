// Prints the order in which its blocks run.
__global__ void speak() { printf("%d ", blockIdx.x); }
int main() { speak<<<12, 1>>>(); }
