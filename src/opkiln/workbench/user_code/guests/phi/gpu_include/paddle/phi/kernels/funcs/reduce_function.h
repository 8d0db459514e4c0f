// Paddle's own header. To reduce a whole tensor it uses an iterator that CUB 3 no longer has, so
// that one case is done here.
#pragma once
#include "paddle/phi/kernels/funcs/cub.h"
#include "paddle/phi/kernels/funcs/elementwise_base.h"

namespace opkiln_cub {

template <class Value, class Transform, class Pointer>
struct TransformInputIterator {
  Pointer data;
  Transform transform;

  TransformInputIterator(Pointer data, Transform transform) : data(data), transform(transform) {}
  __device__ Value operator[](int64_t i) const { return transform(data[i]); }
};

// One warp does it all. Each lane takes a share, and the first combines them.
template <class Input, class Value, class Reducer>
__global__ void reduce(Input input, Value* output, int64_t count, Reducer reducer, Value initial) {
  __shared__ char room[32 * sizeof(Value)];
  Value *shares = reinterpret_cast<Value*>(room), share = initial;
  for (int64_t i = threadIdx.x; i < count; i += 32) share = reducer(share, input[i]);
  shares[threadIdx.x] = share;
  __syncthreads();
  if (threadIdx.x) return;
  for (int lane = 1; lane < 32; ++lane) share = reducer(share, shares[lane]);
  *output = share;
}

struct DeviceReduce {
  template <class Input, class Value, class Reducer>
  static void Reduce(void* scratch, size_t& scratch_bytes, Input input, Value* output,
                     int64_t count, Reducer reducer, Value initial, cudaStream_t stream) {
    scratch_bytes = 1;
    if (scratch) reduce<<<1, 32, 0, stream>>>(input, output, count, reducer, initial);
  }
};

}  // namespace opkiln_cub

#define cub opkiln_cub
#include_next "paddle/phi/kernels/funcs/reduce_function.h"
#undef cub
