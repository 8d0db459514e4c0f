// The second launch of split-K: it adds up the partial sums in a fixed order, and applies the bias
// and the activation.
#include "../product.h"
#include "ptx/dependent_launch.cuh"
#include "vector.cuh"

namespace ok {

// A thread takes kWidth neighbours; n is a multiple of that.
template <int kWidth, class P>
__global__ void matmul_add_splits(P p, int splits) {
  using Index = typename P::Index;
  Index position = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * kWidth, line = position / p.n;
  auto one = p[line / p.m];
  Index row = line % p.m, column = position % p.n;
  launch_dependents();
  wait_for_previous_grid();
  if (line >= p.batch.count * p.m) return;

  Array<typename P::W, kWidth> sums = {};
  Array<typename P::Stored, kWidth> biases;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) biases[i] = p.stored_bias(column + i);
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    auto part = Vector<typename P::W, kWidth>::load(p.partial_of(one, split, row, column)).unpack();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += part[i];
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) p.finish(one, row, column + i, sums[i], biases[i]);
}

}  // namespace ok
