// Four pixels are three 16-byte loads and one 16-byte store.
#include <cuda_runtime.h>

__device__ float gray(float r, float g, float b) { return 0.299f * r + 0.587f * g + 0.114f * b; }

__global__ void convert(const float* rgb, float* output, int count) {
  int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (first + 4 <= count) {
    const float4* source = reinterpret_cast<const float4*>(rgb + 3 * first);
    float4 a = source[0], b = source[1], c = source[2];
    *reinterpret_cast<float4*>(output + first) = {gray(a.x, a.y, a.z), gray(a.w, b.x, b.y),
                                                  gray(b.z, b.w, c.x), gray(c.y, c.z, c.w)};
  } else {
    for (int i = first; i < count; ++i)
      output[i] = gray(rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2]);
  }
}

extern "C" void solve(const float* input, float* output, int width, int height) {
  convert<<<(width * height + 1023) / 1024, 256>>>(input, output, width * height);
}
