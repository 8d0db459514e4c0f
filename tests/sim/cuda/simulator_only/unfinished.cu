// Work that is used before its wait, on sm_90. A comment marks the line of each finding.
#include <map>
#include <string>

#include "../programs/testing.h"

std::map<std::string, void (*)()> cases;
#define CASE(name)                            \
  void name();                                \
  const auto name##_ = cases[#name] = name; \
  void name()

__global__ void put(int* x) { *x = 7; }
__global__ void get(const int* x, int* y) {
  *y = *x;  // error: race
}
void two_streams(bool waits) {
  int *x = zeros<int>(1), *y = zeros<int>(1);
  cudaStream_t first, second;
  cudaEvent_t done;
  cudaStreamCreate(&first), cudaStreamCreate(&second), cudaEventCreate(&done);
  put<<<1, 1, 0, first>>>(x);
  cudaEventRecord(done, first);
  if (waits) cudaStreamWaitEvent(second, done);
  get<<<1, 1, 0, second>>>(x, y);
}
CASE(streams_with_no_event) { two_streams(false); }
CASE(right_streams) { two_streams(true); }

int read_managed(bool waits) {
  int* x;
  cudaMallocManaged(&x, sizeof *x);
  put<<<1, 1>>>(x);
  if (waits) cudaDeviceSynchronize();
  return *x;  // error: race
}
CASE(host_with_no_wait) { EXPECT(read_managed(false) == 7); }
CASE(right_host) { EXPECT(read_managed(true) == 7); }

__device__ unsigned address(void* pointer) { return __cvta_generic_to_shared(pointer); }

__global__ void bulk_copy(const int* x, int* y, bool waits) {
  __shared__ alignas(16) int tile[4];
  __shared__ unsigned long long barrier;
  asm volatile(
      "mbarrier.init.shared.b64 [%2], 1; fence.proxy.async;"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%2], 16;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
      :: "r"(address(tile)), "l"(x), "r"(address(&barrier)) : "memory");
  if (waits)
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again; }"
                 :: "r"(address(&barrier)) : "memory");
  *y = tile[1];  // error: missing-sync
}
CASE(bulk_copy_with_no_wait) { bulk_copy<<<1, 1>>>(zeros<int>(4), zeros<int>(1), false); }
CASE(right_bulk_copy) { bulk_copy<<<1, 1>>>(zeros<int>(4), zeros<int>(1), true); }

__global__ void product(float* y, bool waits) {
  __shared__ alignas(128) unsigned ones[128];
  ones[threadIdx.x] = 0x3c003c00;
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  const unsigned long long descriptor = address(ones) % (1 << 18) / 16;  // Its strides are 0.
  float d[4] = {};
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(descriptor));
  if (waits) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  y[threadIdx.x] = d[0];  // error: missing-sync
}
CASE(wgmma_with_no_wait) { product<<<1, 128>>>(zeros<float>(128), false); }
CASE(right_wgmma) {
  float* y = zeros<float>(128);
  product<<<1, 128>>>(y, true);
  EXPECT(fetch(y + 127) == 16);
}

__global__ void video(int* x, bool reaches) {
  if (reaches) asm("vadd.s32.s32.s32 %0, %0, %0;" : "+r"(*x));  // error: unsupported
}
CASE(unknown_instruction) { video<<<1, 1>>>(zeros<int>(1), true); }
CASE(right_if_never_reached) { video<<<1, 1>>>(zeros<int>(1), false); }

__global__ void idle() {}  // error: bad-launch
CASE(kernel_called_like_a_function) {
  void (*function)() = idle;
  function();
  EXPECT(!strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorMissingConfiguration"));
}

CASE(right_callback_runs_and_is_never_captured) {
  cudaStream_t stream;
  int calls = 0;
  auto count = [](cudaStream_t, cudaError_t, void* calls) { ++*static_cast<int*>(calls); };
  cudaStreamCreate(&stream);
  EXPECT(cudaStreamAddCallback(stream, count, &calls, 0) == cudaSuccess && calls == 1);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  EXPECT(cudaStreamAddCallback(stream, count, &calls, 0) == cudaErrorStreamCaptureUnsupported);
}

CASE(unknown_call) {
  cudaIpcMemHandle_t handle;
  cudaIpcGetMemHandle(&handle, zeros<int>(1));  // error: unsupported
}

int main(int, char** arguments) {
  cases.at(arguments[1])();
  cudaDeviceReset();
  return failures != 0;
}
