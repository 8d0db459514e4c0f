// out = norm(x) + residual, for a norm that no product takes in, such as one that follows a layer.
// A block takes a row. Each of its warps finds the moments for itself, which saves a barrier.
#include "ptx/dependent_launch.cuh"
#include "values.cuh"

namespace ok {

template <class T>
__global__ void decode_normalize(const T* x, const T* residual, T* out, Norm<T> norm, int size) {
  i64 start = i64(blockIdx.x) * size;
  launch_dependents();
  norm.prefetch(size);
  wait_for_previous_grid();
  Moments moments = moments_of<8>(x + start, size, norm);
  for (int k = threadIdx.x * kRun<T>; k < size; k += blockDim.x * kRun<T>) {
    Run<T> y = norm.applied(Run<T>::load(x + start + k), moments, k);
    if (residual) y = Run<T>::pack(y.unpack() + Run<T>::load(residual + start + k).unpack());
    y.store(out + start + k);
  }
}

}  // namespace ok
