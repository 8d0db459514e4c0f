// Wide, broadcast and long-running accesses.
__global__ void k(float4* x, char* bytes) {
  __shared__ float4 tile[64];
  tile[2 * threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[0];
  for (int i = threadIdx.x; i < 96000; i += 32) bytes[i] = 1;
}
int main() {
  float4* x;
  char* bytes;
  cudaMallocManaged(&x, 512);
  cudaMallocManaged(&bytes, 96000);
  k<<<1, 32>>>(x, bytes);
}
