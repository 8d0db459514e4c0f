// cuBLAS's usual calls, as plain references: every result is computed in double and rounded once,
// whatever the math mode.
#include <cstring>
#include <numeric>

#include "cublas_lt.h"
#include "matrix.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace oksim {
namespace {

// One call of the library, by whom, and with which handle.
struct Call {
  const char* name;
  const void* caller;
  cublasHandle_t handle;

  Factor factor(const void* address, cudaDataType type) const {
    return {address, type, handle && handle->pointers == CUBLAS_POINTER_MODE_DEVICE};
  }
  template <class Real> Factor factor(const Real* address) const {
    return factor(address, kTypeOf<Real>);
  }

  template <class Work>
  cublasStatus_t run(std::initializer_list<Matrix> matrices, Work work, bool waits = false) const {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    for (const Matrix& each : matrices)
      if (!each.is_valid()) return CUBLAS_STATUS_INVALID_VALUE;
    bool is_issued = issue(name, handle->stream, waits, [work, caller = caller] { work(caller); });
    return is_issued ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
  }

  // y = combine(x, y, alpha), element by element.
  template <class Combine>
  cublasStatus_t update(Factor alpha, Matrix x, Matrix y, Combine combine) const {
    return run({}, [=](const void* caller) {
      Numbers from = x.read(caller), to = y.read(caller);
      const double scale = alpha.get(caller);
      for (size_t i = 0; i < to.size(); ++i) to[i] = combine(from[i], to[i], scale);
      y.write(to, caller);
    });
  }

  // A result that goes to the host makes the call wait.
  template <class Result, class Reduce>
  cublasStatus_t reduce(Result* result, Reduce reduce) const {
    const bool is_on_host = handle && handle->pointers == CUBLAS_POINTER_MODE_HOST;
    auto work = [=](const void* caller) {
      if (!is_on_host) will_use(result, sizeof *result, false, true, caller);
      *result = reduce(caller);
    };
    return run({}, work, is_on_host);
  }
};

// The matrices of one operand of a batch: evenly spaced, or named by an array of pointers.
struct Batch {
  Matrix first;
  long long stride;
  bool is_listed = false;

  Matrix at(int i, const void* caller) const {
    if (!is_listed) return first.moved(i * stride);
    auto pointer = static_cast<const void* const*>(first.start) + i;
    will_use(pointer, sizeof *pointer, true, false, caller);
    Matrix one = first;
    one.start = *pointer;
    return one;
  }
};

cublasStatus_t gemm(const Call& call, Factor alpha, Batch a, Batch b, Factor beta, Batch c,
                    int count) {
  return call.run({a.first, b.first, c.first}, [=](const void* caller) {
    for (int i = 0; i < count; ++i) {
      const Matrix to = c.at(i, caller);
      to.write(product(alpha.get(caller), a.at(i, caller), b.at(i, caller), beta.get(caller), to,
                       caller),
               caller);
    }
  });
}

cudaDataType type_of_factors(cublasComputeType_t compute) {
  switch (compute) {
    case CUBLAS_COMPUTE_16F:
    case CUBLAS_COMPUTE_16F_PEDANTIC:
      return CUDA_R_16F;
    case CUBLAS_COMPUTE_64F:
    case CUBLAS_COMPUTE_64F_PEDANTIC:
      return CUDA_R_64F;
    case CUBLAS_COMPUTE_32I:
    case CUBLAS_COMPUTE_32I_PEDANTIC:
      return CUDA_R_32I;
    default:
      return CUDA_R_32F;
  }
}

double dot(const Numbers& x, const Numbers& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

// The position, from 1, of the first largest magnitude, or with a sign of -1, of the first
// smallest.
int position_of_extreme(const Numbers& x, int sign) {
  auto is_less = [=](double a, double b) { return sign * fabs(a) < sign * fabs(b); };
  return x.empty() ? 0 : std::max_element(x.begin(), x.end(), is_less) - x.begin() + 1;
}

cublasStatus_t copy_rows(void* to, int to_step, const void* from, int from_step, int width,
                         int rows, int bytes, cudaMemcpyKind kind) {
  return cudaMemcpy2D(to, size_t(to_step) * bytes, from, size_t(from_step) * bytes,
                      size_t(width) * bytes, rows, kind)
             ? CUBLAS_STATUS_MAPPING_ERROR
             : CUBLAS_STATUS_SUCCESS;
}

}  // namespace
}  // namespace oksim

using namespace oksim;
#define OKSIM_CALL(name) \
  Call { #name, __builtin_return_address(0), handle }

// Handles.

#define OKSIM_SIMPLE(name, action, ...) \
  cublasStatus_t name(__VA_ARGS__) { return action, CUBLAS_STATUS_SUCCESS; }
OKSIM_SIMPLE(cublasCreate, *handle = new cublasContext, cublasHandle_t* handle)
OKSIM_SIMPLE(cublasDestroy, delete handle, cublasHandle_t handle)
OKSIM_SIMPLE(cublasSetStream, handle->stream = stream, cublasHandle_t handle, cudaStream_t stream)
OKSIM_SIMPLE(cublasGetStream, *stream = handle->stream, cublasHandle_t handle, cudaStream_t* stream)
OKSIM_SIMPLE(cublasSetPointerMode, handle->pointers = mode, cublasHandle_t handle,
             cublasPointerMode_t mode)
OKSIM_SIMPLE(cublasGetPointerMode, *mode = handle->pointers, cublasHandle_t handle,
             cublasPointerMode_t* mode)
OKSIM_SIMPLE(cublasSetMathMode, handle->math = mode, cublasHandle_t handle, cublasMath_t mode)
OKSIM_SIMPLE(cublasGetMathMode, *mode = handle->math, cublasHandle_t handle, cublasMath_t* mode)
OKSIM_SIMPLE(cublasSetWorkspace, void(), cublasHandle_t, void*, size_t)
OKSIM_SIMPLE(cublasGetVersion, *version = CUBLAS_VERSION, cublasHandle_t, int* version)

const char* cublasGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_MAPPING_ERROR:
      return "CUBLAS_STATUS_MAPPING_ERROR";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "CUBLAS_STATUS_EXECUTION_FAILED";
    default:
      return "an error that the simulator never gives";
  }
}
const char* cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }

#define OKSIM_TRANSFERS(verb, kind)                                                                \
  cublasStatus_t cublas##verb##Vector(int n, int bytes, const void* from, int from_step, void* to, \
                                      int to_step) {                                               \
    const bool is_dense = from_step == 1 && to_step == 1;                                          \
    return is_dense ? copy_rows(to, n, from, n, n, 1, bytes, kind)                                 \
                    : copy_rows(to, to_step, from, from_step, 1, n, bytes, kind);                  \
  }                                                                                                \
  cublasStatus_t cublas##verb##Matrix(int rows, int columns, int bytes, const void* from,          \
                                      int from_step, void* to, int to_step) {                      \
    return copy_rows(to, to_step, from, from_step, rows, columns, bytes, kind);                    \
  }
OKSIM_TRANSFERS(Set, cudaMemcpyHostToDevice)
OKSIM_TRANSFERS(Get, cudaMemcpyDeviceToHost)

// Levels 1 and 2, and the sum of two matrices. `S` is the type's letter, and `s` that in lower
// case.

#define OKSIM_X Matrix::vector(x, n, x_step)
#define OKSIM_Y Matrix::vector(y, n, y_step)
#define OKSIM_REDUCTION(name, Real, Result, ...)                                                 \
  cublasStatus_t name(cublasHandle_t handle, int n, const Real* x, int x_step, Result* result) { \
    return OKSIM_CALL(name).reduce(result, [=](const void* caller) {                             \
      const Numbers v = OKSIM_X.read(caller);                                                    \
      return __VA_ARGS__;                                                                        \
    });                                                                                          \
  }
#define OKSIM_VECTOR_CALLS(S, s, Real)                                                             \
  OKSIM_REDUCTION(cublas##S##nrm2, Real, Real, sqrt(dot(v, v)))                                    \
  OKSIM_REDUCTION(cublas##S##asum, Real, Real,                                                     \
                  std::accumulate(v.begin(), v.end(), 0.0,                                         \
                                  [](double sum, double e) { return sum + fabs(e); }))             \
  OKSIM_REDUCTION(cublasI##s##amax, Real, int, position_of_extreme(v, 1))                          \
  OKSIM_REDUCTION(cublasI##s##amin, Real, int, position_of_extreme(v, -1))                         \
  cublasStatus_t cublas##S##dot(cublasHandle_t handle, int n, const Real* x, int x_step,           \
                                const Real* y, int y_step, Real* result) {                         \
    return OKSIM_CALL(cublas##S##dot).reduce(result, [=](const void* caller) {                     \
      return dot(OKSIM_X.read(caller), OKSIM_Y.read(caller));                                      \
    });                                                                                            \
  }                                                                                                \
  cublasStatus_t cublas##S##axpy(cublasHandle_t handle, int n, const Real* alpha, const Real* x,   \
                                 int x_step, Real* y, int y_step) {                                \
    const Call call = OKSIM_CALL(cublas##S##axpy);                                                 \
    return call.update(call.factor(alpha), OKSIM_X, OKSIM_Y,                                       \
                       [](double x, double y, double a) { return a * x + y; });                    \
  }                                                                                                \
  cublasStatus_t cublas##S##scal(cublasHandle_t handle, int n, const Real* alpha, Real* x,         \
                                 int x_step) {                                                     \
    const Call call = OKSIM_CALL(cublas##S##scal);                                                 \
    return call.update(call.factor(alpha), OKSIM_X, OKSIM_X,                                       \
                       [](double x, double, double a) { return a * x; });                          \
  }                                                                                                \
  cublasStatus_t cublas##S##copy(cublasHandle_t handle, int n, const Real* x, int x_step, Real* y, \
                                 int y_step) {                                                     \
    return OKSIM_CALL(cublas##S##copy).run({}, [=](const void* caller) {                           \
      OKSIM_Y.write(OKSIM_X.read(caller), caller);                                                 \
    });                                                                                            \
  }                                                                                                \
  cublasStatus_t cublas##S##swap(cublasHandle_t handle, int n, Real* x, int x_step, Real* y,       \
                                 int y_step) {                                                     \
    return OKSIM_CALL(cublas##S##swap).run({}, [=](const void* caller) {                           \
      const Numbers old = OKSIM_Y.read(caller);                                                    \
      OKSIM_Y.write(OKSIM_X.read(caller), caller);                                                 \
      OKSIM_X.write(old, caller);                                                                  \
    });                                                                                            \
  }                                                                                                \
  cublasStatus_t cublas##S##gemv(cublasHandle_t handle, cublasOperation_t operation, int m, int n, \
                                 const Real* alpha, const Real* a, int leading, const Real* x,     \
                                 int x_step, const Real* beta, Real* y, int y_step) {              \
    if (operation != CUBLAS_OP_N) std::swap(m, n);                                                 \
    const Call call = OKSIM_CALL(cublas##S##gemv);                                                 \
    const Matrix left = Matrix::of(a, kTypeOf<Real>, m, n, leading, operation),                    \
                 to = Matrix::vector(y, m, y_step);                                                \
    return call.run(                                                                               \
        {left}, [=, first = call.factor(alpha), second = call.factor(beta)](const void* caller) {  \
      to.write(product(first.get(caller), left, OKSIM_X, second.get(caller), to, caller), caller); \
    });                                                                                            \
  }                                                                                                \
  cublasStatus_t cublas##S##ger(cublasHandle_t handle, int m, int n, const Real* alpha,            \
                                const Real* x, int x_step, const Real* y, int y_step, Real* a,     \
                                int leading) {                                                     \
    const Call call = OKSIM_CALL(cublas##S##ger);                                                  \
    const Matrix to = Matrix::of(a, kTypeOf<Real>, m, n, leading);                                 \
    return call.run({to}, [=, scale = call.factor(alpha)](const void* caller) {                    \
      to.write(product(scale.get(caller), Matrix::vector(x, m, x_step), OKSIM_Y, 1, to, caller),   \
               caller);                                                                            \
    });                                                                                            \
  }                                                                                                \
  cublasStatus_t cublas##S##geam(cublasHandle_t handle, cublasOperation_t of_a,                    \
                                 cublasOperation_t of_b, int m, int n, const Real* alpha,          \
                                 const Real* a, int lda, const Real* beta, const Real* b, int ldb, \
                                 Real* c, int ldc) {                                               \
    const Call call = OKSIM_CALL(cublas##S##geam);                                                 \
    const Matrix to = Matrix::of(c, kTypeOf<Real>, m, n, ldc);                                     \
    const std::pair<Factor, Matrix> terms[] = {                                                    \
        {call.factor(alpha), Matrix::of(a, to.type, m, n, lda, of_a)},                             \
        {call.factor(beta), Matrix::of(b, to.type, m, n, ldb, of_b)}};                             \
    return call.run({to}, [=](const void* caller) {                                                \
      Numbers sum(size_t(m) * n);                                                                  \
      for (const auto& [factor, matrix] : terms) {                                                 \
        const double scale = factor.get(caller);                                                   \
        const Numbers term = scale ? matrix.read(caller) : Numbers();                              \
        for (size_t i = 0; i < term.size(); ++i) sum[i] += scale * term[i];                        \
      }                                                                                            \
      to.write(sum, caller);                                                                       \
    });                                                                                            \
  }
OKSIM_VECTOR_CALLS(S, s, float)
OKSIM_VECTOR_CALLS(D, d, double)

// Products. Each is one matrix, a batch with strides, or a batch that is listed.

#define OKSIM_SHAPE \
  cublasHandle_t handle, cublasOperation_t of_a, cublasOperation_t of_b, int m, int n, int k
#define OKSIM_GEMM(name, factors, a_type, b_type, c_type, a_stride, b_stride, c_stride, is_listed, \
                   count)                                                                          \
  const Call call = OKSIM_CALL(name);                                                              \
  return gemm(call, call.factor(alpha, factors),                                                   \
              {Matrix::of(a, a_type, m, k, lda, of_a), a_stride, is_listed},                       \
              {Matrix::of(b, b_type, k, n, ldb, of_b), b_stride, is_listed},                       \
              call.factor(beta, factors), {Matrix::of(c, c_type, m, n, ldc), c_stride, is_listed}, \
              count)
#define OKSIM_PRODUCTS(S, Real, type)                                                              \
  cublasStatus_t cublas##S##gemm(OKSIM_SHAPE, const Real* alpha, const Real* a, int lda,           \
                                 const Real* b, int ldb, const Real* beta, Real* c, int ldc) {     \
    OKSIM_GEMM(cublas##S##gemm, type, type, type, type, 0, 0, 0, false, 1);                        \
  }                                                                                                \
  cublasStatus_t cublas##S##gemmStridedBatched(OKSIM_SHAPE, const Real* alpha, const Real* a,      \
                                               int lda, long long a_stride, const Real* b,         \
                                               int ldb, long long b_stride, const Real* beta,      \
                                               Real* c, int ldc, long long c_stride, int count) {  \
    OKSIM_GEMM(cublas##S##gemmStridedBatched, type, type, type, type, a_stride, b_stride,          \
               c_stride, false, count);                                                            \
  }                                                                                                \
  cublasStatus_t cublas##S##gemmBatched(OKSIM_SHAPE, const Real* alpha, const Real* const a[],     \
                                        int lda, const Real* const b[], int ldb, const Real* beta, \
                                        Real* const c[], int ldc, int count) {                     \
    OKSIM_GEMM(cublas##S##gemmBatched, type, type, type, type, 0, 0, 0, true, count);              \
  }
OKSIM_PRODUCTS(S, float, CUDA_R_32F)
OKSIM_PRODUCTS(D, double, CUDA_R_64F)
OKSIM_PRODUCTS(H, __half, CUDA_R_16F)

cublasStatus_t cublasSgemmEx(OKSIM_SHAPE, const float* alpha, const void* a, cudaDataType a_type,
                             int lda, const void* b, cudaDataType b_type, int ldb,
                             const float* beta, void* c, cudaDataType c_type, int ldc) {
  OKSIM_GEMM(cublasSgemmEx, CUDA_R_32F, a_type, b_type, c_type, 0, 0, 0, false, 1);
}

cublasStatus_t cublasGemmEx(OKSIM_SHAPE, const void* alpha, const void* a, cudaDataType a_type,
                            int lda, const void* b, cudaDataType b_type, int ldb, const void* beta,
                            void* c, cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t) {
  OKSIM_GEMM(cublasGemmEx, type_of_factors(compute), a_type, b_type, c_type, 0, 0, 0, false, 1);
}

cublasStatus_t cublasGemmStridedBatchedEx(OKSIM_SHAPE, const void* alpha, const void* a,
                                          cudaDataType a_type, int lda, long long a_stride,
                                          const void* b, cudaDataType b_type, int ldb,
                                          long long b_stride, const void* beta, void* c,
                                          cudaDataType c_type, int ldc, long long c_stride,
                                          int count, cublasComputeType_t compute,
                                          cublasGemmAlgo_t) {
  OKSIM_GEMM(cublasGemmStridedBatchedEx, type_of_factors(compute), a_type, b_type, c_type, a_stride,
             b_stride, c_stride, false, count);
}

cublasStatus_t cublasGemmBatchedEx(OKSIM_SHAPE, const void* alpha, const void* const a[],
                                   cudaDataType a_type, int lda, const void* const b[],
                                   cudaDataType b_type, int ldb, const void* beta, void* const c[],
                                   cudaDataType c_type, int ldc, int count,
                                   cublasComputeType_t compute, cublasGemmAlgo_t) {
  OKSIM_GEMM(cublasGemmBatchedEx, type_of_factors(compute), a_type, b_type, c_type, 0, 0, 0, true,
             count);
}
