// 255 - v flips every bit of a byte, so one XOR inverts a pixel. A thread takes four pixels.
#include <cuda_runtime.h>

constexpr unsigned kColors = 0x00ffffff;

__global__ void invert(unsigned* pixels, int count) {
  int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (first + 4 <= count) {
    uint4* four = reinterpret_cast<uint4*>(pixels + first);
    uint4 p = *four;
    *four = {p.x ^ kColors, p.y ^ kColors, p.z ^ kColors, p.w ^ kColors};
  } else {
    for (int i = first; i < count; ++i) pixels[i] ^= kColors;
  }
}

extern "C" void solve(unsigned char* image, int width, int height) {
  int count = width * height;
  invert<<<(count + 1023) / 1024, 256>>>(reinterpret_cast<unsigned*>(image), count);
}
