// cuBLASLt's product, with a bias and ReLU or GELU. Any other attribute is refused.
#pragma once
#include <cublasLt.h>

#include <cstring>
#include <string>

#include "matrix.h"

namespace oksim {

// These lie in the opaque structs that the handles point to.
struct LtLayout {
  cudaDataType type;
  int order, batch_count;
  long long rows, columns, leading, batch_stride;

  Matrix matrix(const void* start, int operation, int batch) const {
    const bool is_plain = (operation == CUBLAS_OP_N) == (order == CUBLASLT_ORDER_COL);
    const bool swaps = operation != CUBLAS_OP_N;
    return Matrix::of(start, type, swaps ? columns : rows, swaps ? rows : columns, leading,
                      is_plain ? CUBLAS_OP_N : CUBLAS_OP_T)
        .moved(batch * batch_stride);
  }
};

struct LtProduct {
  cudaDataType factors;
  int of_a = CUBLAS_OP_N, of_b = CUBLAS_OP_N, pointers = CUBLASLT_POINTER_MODE_HOST;
  int epilogue = CUBLASLT_EPILOGUE_DEFAULT, bias_type = -1;
  const void* bias = nullptr;

  void finish(Numbers& sums, const Matrix& d, const void* caller) const {
    const cudaDataType type = bias_type < 0 ? d.type : cudaDataType(bias_type);
    const Numbers terms = epilogue & CUBLASLT_EPILOGUE_BIAS
                              ? Matrix::of(bias, type, d.rows, 1, d.rows).read(caller)
                              : Numbers(d.rows);
    for (size_t at = 0; at < sums.size(); ++at) {
      double x = sums[at] + terms[at % d.rows];
      if (epilogue & CUBLASLT_EPILOGUE_RELU) x = std::max(x, 0.0);
      if (epilogue & CUBLASLT_EPILOGUE_GELU)
        x *= (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
      sums[at] = x;
    }
  }
};

template <class Field>
cublasStatus_t set(Field& field, const void* value, size_t bytes) {
  if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  return memcpy(&field, value, bytes), CUBLAS_STATUS_SUCCESS;
}

[[noreturn]] inline void refuse_setting(const char* kind, int number) {
  unsupported(("cuBLASLt's " + (kind + (" " + std::to_string(number))) +
               ", which the simulator does not model")
                  .c_str(),
              "");
}

template <class Own, class Opaque>
cublasStatus_t create(Opaque** handle, const Own& contents) {
  static_assert(sizeof(Own) <= sizeof(Opaque));
  return memcpy(*handle = new Opaque, &contents, sizeof contents), CUBLAS_STATUS_SUCCESS;
}

}  // namespace oksim

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return cublasCreate(reinterpret_cast<cublasHandle_t*>(handle));
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return cublasDestroy(reinterpret_cast<cublasHandle_t>(handle));
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t it) {
  return delete it, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t it) {
  return delete it, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t it) {
  return delete it, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* it) {
  return oksim::create(it, 0);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t,
                                                    const void*, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* it, cublasComputeType_t,
                                        cudaDataType factors) {
  return oksim::create(it, oksim::LtProduct{factors});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t it,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  auto& product = *reinterpret_cast<oksim::LtProduct*>(it);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_SCALE_TYPE:
      return oksim::set(product.factors, value, bytes);
    case CUBLASLT_MATMUL_DESC_POINTER_MODE:
      return oksim::set(product.pointers, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSA:
      return oksim::set(product.of_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB:
      return oksim::set(product.of_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
      return oksim::set(product.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
      return oksim::set(product.bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE:
      return oksim::set(product.bias_type, value, bytes);
    default:
      oksim::refuse_setting("product attribute", attribute);
  }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* it, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  return oksim::create(it, oksim::LtLayout{type, CUBLASLT_ORDER_COL, 1, (long long)rows,
                                           (long long)columns, leading, 0});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t it,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  auto& layout = *reinterpret_cast<oksim::LtLayout*>(it);
  switch (attribute) {
    case CUBLASLT_MATRIX_LAYOUT_ORDER:
      return oksim::set(layout.order, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT:
      return oksim::set(layout.batch_count, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET:
      return oksim::set(layout.batch_stride, value, bytes);
    default:
      oksim::refuse_setting("layout attribute", attribute);
  }
}

// There is one algorithm.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  return results[0] = {}, *count = 1, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t described, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t of_a, const void* b,
                              cublasLtMatrixLayout_t of_b, const void* beta, const void* c,
                              cublasLtMatrixLayout_t of_c, void* d, cublasLtMatrixLayout_t of_d,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  using namespace oksim;
  const LtProduct p = *reinterpret_cast<LtProduct*>(described);
  auto layout = [](cublasLtMatrixLayout_t it) {
    const LtLayout own = *reinterpret_cast<LtLayout*>(it);
    if (own.order > CUBLASLT_ORDER_ROW) refuse_setting("order", own.order);
    return own;
  };
  const LtLayout in_a = layout(of_a), in_b = layout(of_b), in_c = layout(of_c), in_d = layout(of_d);
  if (p.epilogue &
      ~(CUBLASLT_EPILOGUE_DEFAULT | CUBLASLT_EPILOGUE_RELU_BIAS | CUBLASLT_EPILOGUE_GELU))
    refuse_setting("epilogue", p.epilogue);
  if (p.pointers > CUBLASLT_POINTER_MODE_DEVICE) refuse_setting("pointer mode", p.pointers);
  const Matrix left = in_a.matrix(a, p.of_a, 0), right = in_b.matrix(b, p.of_b, 0);
  if (left.columns != right.rows || left.rows != in_d.rows || right.columns != in_d.columns ||
      in_c.rows != in_d.rows || in_c.columns != in_d.columns)
    return CUBLAS_STATUS_INVALID_VALUE;

  const Factor first(alpha, p.factors, p.pointers), second(beta, p.factors, p.pointers);
  bool is_issued = issue(__func__, stream, false, [=, caller = __builtin_return_address(0)] {
    for (int i = 0; i < in_d.batch_count; ++i) {
      const Matrix to = in_d.matrix(d, CUBLAS_OP_N, i);
      Numbers sums =
          product(first.get(caller), in_a.matrix(a, p.of_a, i), in_b.matrix(b, p.of_b, i),
                  second.get(caller), in_c.matrix(c, CUBLAS_OP_N, i), caller);
      p.finish(sums, to, caller);
      to.write(sums, caller);
    }
  });
  return is_issued ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
