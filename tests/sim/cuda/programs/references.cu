// cuBLAS and cuRAND's host API, for which the simulator has plain references.
#include <cublas_v2.h>
#include <curand.h>

#include <numeric>

#include "testing.h"

using Floats = std::vector<float>;

int main() {
  cublasHandle_t blas;
  cublasCreate(&blas);
  const float one = 1, two = 2, zero = 0;
  float *a = upload(Floats{1, 2, 3, 4, 5, 6}), *c = unset<float>(4), dot;
  // a is 2 x 3, by columns, and c becomes a times its transpose.
  cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 3, &one, a, 2, a, 2, &zero, c, 2);
  EXPECT(download(c, 4) == Floats{35, 44, 44, 56});
  cublasSaxpy(blas, 3, &two, a, 2, c, 1);
  EXPECT(download(c, 4) == Floats{37, 50, 54, 56});
  cublasSdot(blas, 6, a, 1, a, 1, &dot);
  EXPECT(dot == 91);
  cublasDestroy(blas);

  curandGenerator_t generator;
  curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_DEFAULT);
  curandSetPseudoRandomGeneratorSeed(generator, 7);
  float* uniform = unset<float>(4096);
  curandGenerateUniform(generator, uniform, 4096);
  const Floats drawn = download(uniform, 4096);
  EXPECT(fabs(std::accumulate(drawn.begin(), drawn.end(), 0.0) / 4096 - 0.5) < 0.03);
  printf("the first number is %.6f\n", drawn[0]);
  curandDestroyGenerator(generator);
  return finish();
}
