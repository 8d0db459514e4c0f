// Graphs, stream-ordered memory, textures and cooperative launches, and what differs between the
// host's code and the device's.
#include <cooperative_groups.h>
#include <cuda_fp8.h>

#include <cmath>

#include "testing.h"

__global__ void times_plus(int* x, int factor, int term) { *x = *x * factor + term; }

void graphs() {
  int* x = zeros<int>(1);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaGraph_t graph;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  times_plus<<<1, 1, 0, stream>>>(x, 1, 3);
  times_plus<<<1, 1, 0, stream>>>(x, 2, 0);
  cudaStreamEndCapture(stream, &graph);
  EXPECT(fetch(x) == 0);  // Capturing runs nothing.
  cudaGraphExec_t runnable;
  cudaGraphInstantiate(&runnable, graph, 0);
  for (int i = 0; i < 2; ++i) cudaGraphLaunch(runnable, stream);
  EXPECT(fetch(x) == 18);

  int *scratch, result = 0;
  cudaMallocAsync(&scratch, sizeof(int), stream);
  cudaMemcpyAsync(scratch, x, sizeof(int), cudaMemcpyDeviceToDevice, stream);
  times_plus<<<1, 1, 0, stream>>>(scratch, 2, 1);
  cudaMemcpyAsync(&result, scratch, sizeof(int), cudaMemcpyDeviceToHost, stream);
  cudaFreeAsync(scratch, stream);
  cudaStreamSynchronize(stream);
  EXPECT(result == 37);
}

__global__ void sample(cudaTextureObject_t texture) {
  REQUIRE(tex2D<float>(texture, 0.5f, 1.5f) == 4);   // the centre of an element
  REQUIRE(tex2D<float>(texture, 1.0f, 1.0f) == 3);   // the mean of all four
  REQUIRE(tex2D<float>(texture, 9.0f, -9.0f) == 2);  // clamped
}

void textures() {
  const float values[] = {0, 2, 4, 6};
  const cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
  cudaResourceDesc resource{};
  resource.resType = cudaResourceTypeArray;
  cudaMallocArray(&resource.res.array.array, &format, 2, 2);
  cudaMemcpy2DToArray(resource.res.array.array, 0, 0, values, 8, 8, 2, cudaMemcpyHostToDevice);
  cudaTextureDesc sampling{};
  sampling.addressMode[0] = sampling.addressMode[1] = cudaAddressModeClamp;
  sampling.filterMode = cudaFilterModeLinear;
  cudaTextureObject_t texture;
  cudaCreateTextureObject(&texture, &resource, &sampling, nullptr);
  sample<<<1, 1>>>(texture);
  EXPECT(device_agrees());
}

__global__ void reverse_grid(int* x) {
  const auto grid = cooperative_groups::this_grid();
  const int own = grid.thread_rank(), other = grid.size() - 1 - own;
  x[own] = own;
  grid.sync();
  REQUIRE(x[other] == other);
}

__host__ __device__ int side() {
#ifdef __CUDA_ARCH__
  return 1;
#else
  return 0;
#endif
}

__global__ void arithmetic(float large, float nan, int count) {
  REQUIRE(side() == 1);
  REQUIRE((int)large == 0x7fffffff && static_cast<unsigned>(-large) == 0 && int(nan) == 0);
  volatile int one = 1;  // nvcc takes a shifted constant to be nonzero, whatever the count.
  REQUIRE(unsigned(one) << count == 0 && (-8 * one) >> count == -1);
  REQUIRE(float(__nv_fp8_e4m3(1.3f)) == 1.25f && float(__nv_fp8_e4m3(large)) == 448);

  unsigned lanes;
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.ballot.sync.b32 %0, p, 1; }"
      : "=r"(lanes)
      : "r"(count));
  REQUIRE(lanes == 1);

  int total;
  asm("{ .reg .pred more; .reg .s32 i; mov.s32 i, %1; mov.s32 %0, 0;\n"
      "again: add.s32 %0, %0, i; sub.s32 i, i, 1; setp.gt.s32 more, i, 0; @more bra again; }"
      : "=r"(total)
      : "r"(count));
  REQUIRE(total == count * (count + 1) / 2);
}

struct Shape {
  __device__ virtual int sides() { return 3; }
};
__global__ void create(Shape** shape) { *shape = new Shape; }
__global__ void use(Shape** shape, int dim3) {  // A parameter may have the name of a type.
  REQUIRE((*shape)->sides() == dim3);
  delete *shape;
}

int main() {
  graphs();
  textures();

  int* x = unset<int>(8 * 64);
  void* arguments[] = {&x};
  EXPECT(cudaLaunchCooperativeKernel(reverse_grid, 8, 64, arguments) == cudaSuccess);
  EXPECT(device_agrees());

  arithmetic<<<1, 1>>>(1e20f, NAN, 32);
  EXPECT(device_agrees() && side() == 0);

  Shape** shape = unset<Shape*>(1);
  create<<<1, 1>>>(shape);
  use<<<1, 1>>>(shape, 3);
  EXPECT(device_agrees());
  return finish();
}
