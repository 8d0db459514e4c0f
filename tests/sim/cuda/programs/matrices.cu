// wmma, and the library's wrappers for mma.sync, ldmatrix and cp.async. Small integers keep every
// product exact. With -D NO_WAIT the copies are read before they have landed.
#include <cuda_bf16.h>
#include <mma.h>

#include "tensor_core.cuh"
#include "testing.h"

using namespace nvcuda;

int a_at(int row, int k) { return (row * 7 + k * 3 + row * k) % 11 - 5; }
int b_at(int k, int column) { return (k * 5 + column * 2 + k / 3 * column) % 13 - 6; }

template <class T, class At>
T* matrix(int rows, int columns, At at) {
  std::vector<T> host;
  for (int i = 0; i < rows * columns; ++i) host.push_back(T(float(at(i / columns, i % columns))));
  return upload(host);
}

template <class T>
bool is_product(const T* c, int m, int n, int depth, int start = 0) {
  std::vector<T> got = download(c, m * n);
  for (int i = 0; i < m * n; ++i) {
    int wanted = start;
    for (int k = 0; k < depth; ++k) wanted += a_at(i / n, k) * b_at(k, i % n);
    if (float(got[i]) != wanted) return false;
  }
  return true;
}

template <int kM, int kN, int kK, class Element, class T, class Sum>
__global__ void with_wmma(const T* a, const T* b_transposed, Sum* c) {
  wmma::fragment<wmma::matrix_a, kM, kN, kK, Element, wmma::row_major> tile_a;
  wmma::fragment<wmma::matrix_b, kM, kN, kK, Element, wmma::col_major> tile_b;
  wmma::fragment<wmma::accumulator, kM, kN, kK, Sum> sum;
  wmma::fill_fragment(sum, Sum(1));
  wmma::load_matrix_sync(tile_a, a, kK);
  wmma::load_matrix_sync(tile_b, b_transposed, kK);
  wmma::mma_sync(sum, tile_a, tile_b, sum);
  for (int i = 0; i < sum.num_elements; ++i) sum.x[i] += Sum(2);
  wmma::store_matrix_sync(c, sum, kN, wmma::mem_row_major);
}

template <int kM, int kN, int kK, class Element, class T, class Sum>
bool wmma_is_right() {
  Sum* c = unset<Sum>(kM * kN);
  T* b = matrix<T>(kN, kK, [](int column, int k) { return b_at(k, column); });
  with_wmma<kM, kN, kK, Element><<<1, 32>>>(matrix<T>(kM, kK, a_at), b, c);
  return is_product(c, kM, kN, kK, 3);
}

__device__ void store(float* c, const float (&sum)[4]) {
  for (int i = 0; i < 4; ++i) c[(threadIdx.x / 4 + i / 2 * 8) * 8 + threadIdx.x % 4 * 2 + i % 2] = sum[i];
}

// 16x16 times 16x8, both row-major. Only the first `depth` rows of b are read; the rest are zeros.
template <class Ours, class T>
__global__ void with_mma(const T* a, const T* b, float* c, int depth) {
  __shared__ __align__(16) T tile_a[16][16];
  __shared__ __align__(16) T tile_b[16][8];
  int lane = threadIdx.x;
  ok::cp_async<16>(&tile_a[lane / 2][lane % 2 * 8], a + lane * 8);
  ok::cp_async_commit();
  ok::cp_async<8>(&tile_b[lane / 2][lane % 2 * 4], b + lane * 4, lane / 2 < depth ? 8 : 0);
  ok::cp_async_commit();
  unsigned part_a[4], part_b[2], corner[1];
  ok::cp_async_wait<1>();
  __syncthreads();
  ok::ldmatrix(part_a, &tile_a[lane % 16][lane / 16 * 8]);
  ok::ldmatrix(corner, &tile_a[lane % 8][0]);
  REQUIRE(corner[0] == part_a[0]);
#ifndef NO_WAIT
  ok::cp_async_wait<0>();
#endif
  __syncthreads();
  ok::ldmatrix<true>(part_b, &tile_b[lane % 16][0]);
  float sum[4] = {1, 1, 1, 1};
  ok::mma_m16n8k16<Ours>(sum, part_a, part_b);
  store(c, sum);
}

template <class Ours, class T>
bool mma_is_right(int depth) {
  float* c = unset<float>(16 * 8);
  with_mma<Ours><<<1, 32>>>(matrix<T>(16, 16, a_at), matrix<T>(16, 8, b_at), c, depth);
  return is_product(c, 16, 8, depth, 1);
}

__global__ void with_tf32(const float* a, const float* b, float* c, float tie) {
  int g = threadIdx.x / 4, t = threadIdx.x % 4;
  unsigned part_a[4], part_b[2];
  for (int i = 0; i < 4; ++i) part_a[i] = ok::to_tf32(a[(g + i % 2 * 8) * 8 + t + i / 2 * 4]) | 0x1fff;  // bits that are ignored
  for (int i = 0; i < 2; ++i) part_b[i] = ok::to_tf32(b[(t + i * 4) * 8 + g]);
  float sum[4] = {};
  ok::mma_m16n8k8_tf32(sum, part_a, part_b);
  store(c, sum);
  REQUIRE(ok::to_tf32(tie) == 0x3f802000);
}

int main() {
  EXPECT(wmma_is_right<16, 16, 16, half, half, float>());
  EXPECT(wmma_is_right<32, 8, 16, half, half, half>());
  EXPECT(wmma_is_right<8, 32, 16, __nv_bfloat16, __nv_bfloat16, float>());
  EXPECT(wmma_is_right<16, 16, 8, wmma::precision::tf32, float, float>());
  EXPECT(wmma_is_right<16, 16, 16, signed char, signed char, int>());
  EXPECT(wmma_is_right<8, 8, 4, double, double, double>());
  EXPECT(mma_is_right<ok::f16, half>(16));
  EXPECT(mma_is_right<ok::bf16, __nv_bfloat16>(11));
  float* c = unset<float>(16 * 8);
  with_tf32<<<1, 32>>>(matrix<float>(16, 8, a_at), matrix<float>(8, 8, b_at), c, 1 + 0x1p-11f);
  EXPECT(is_product(c, 16, 8, 8));
  EXPECT(device_agrees());
  return finish();
}
