// Copies 16-bit matrices with any strides into rows that start on 16 bytes, as tensor cores need.
#include "indexing.h"
#include "ptx/dependent_launch.cuh"
#include "vector.cuh"

namespace ok {

using Eight = Vector<u16, 8>;

// Eight of the sixteen elements at `aligned`, after the first `skipped`.
OK_INLINE Eight realigned(const u16* aligned, int skipped) {
  return Eight::load(aligned).joined(Eight::load(aligned + 8), skipped);
}

// `vectors` gives each vector's offset in both tensors, and its place along its row.
template <class Vectors, class Index = typename Vectors::Index>
__global__ void matmul_repack(u16* to, const u16* from, Vectors vectors, Index length, Index step) {
  Index position = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  auto offsets = vectors.offsets(position);
  wait_for_previous_grid();
  launch_dependents();
  if (position >= vectors.count) return;
  to += offsets[0];
  from += offsets[1];
  int skipped = u64(from) / 2 % 8;
  Index start = offsets[2] - skipped;
  if (step == 1 && start >= 0 && start + 16 <= length) {
    realigned(from - skipped, skipped).store(to);
  } else {
    Eight::Values elements;
#pragma unroll
    for (int i = 0; i < 8; ++i) elements[i] = offsets[2] + i < length ? from[i * step] : 0;
    Eight::pack(elements).store(to);
  }
}

}  // namespace ok
