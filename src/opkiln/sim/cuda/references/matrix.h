// A column-major matrix in device memory, of any real type. Arithmetic is done in double.
#pragma once
#include <cublas_v2.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "operation.h"

namespace oksim {

// Calls use(a null pointer to the element type).
template <class Use>
auto with_type(cudaDataType type, Use use) {
  switch (type) {
    case CUDA_R_16F:
      return use(static_cast<__half*>(nullptr));
    case CUDA_R_16BF:
      return use(static_cast<__nv_bfloat16*>(nullptr));
    case CUDA_R_32F:
      return use(static_cast<float*>(nullptr));
    case CUDA_R_64F:
      return use(static_cast<double*>(nullptr));
    case CUDA_R_8I:
      return use(static_cast<signed char*>(nullptr));
    case CUDA_R_32I:
      return use(static_cast<int*>(nullptr));
    default:
      unsupported("a cuBLAS call with a complex or FP8 type, which the simulator does not model",
                  "");
  }
}

template <class Value> constexpr cudaDataType kTypeOf = CUDA_R_32F;
template <> constexpr cudaDataType kTypeOf<double> = CUDA_R_64F;
template <> constexpr cudaDataType kTypeOf<__half> = CUDA_R_16F;

template <class Value> double widened(Value x) { return x; }
inline double widened(__half x) { return __half2float(x); }
inline double widened(__nv_bfloat16 x) { return __bfloat162float(x); }

using Numbers = std::vector<double>;  // a matrix's elements, column after column

// Element (i, j) lies i * row_step + j * column_step elements from `start`.
struct Matrix {
  const void* start;
  cudaDataType type;
  long rows, columns, row_step, column_step;

  // `rows` x `columns` is its shape after the operation.
  static Matrix of(const void* start, cudaDataType type, long rows, long columns, long leading,
                   cublasOperation_t operation = CUBLAS_OP_N) {
    const bool is_plain = operation == CUBLAS_OP_N;
    return {start, type, rows, columns, is_plain ? 1 : leading, is_plain ? leading : 1};
  }
  // With a negative step a vector runs backwards from its last element.
  template <class Value>
  static Matrix vector(const Value* start, long count, long step) {
    return {start + (step < 0 ? (1 - count) * step : 0),
            kTypeOf<Value>,
            std::max(count, 0l),
            1,
            step,
            0};
  }

  size_t element_bytes() const {
    return with_type(type, [](auto* typed) { return sizeof *typed; });
  }
  bool is_valid() const {
    return rows >= 0 && columns >= 0 &&
           ((row_step == 1 && column_step >= std::max(rows, 1l)) ||
            (column_step == 1 && row_step >= std::max(columns, 1l)));
  }
  Matrix moved(long elements) const {
    Matrix other = *this;
    other.start = static_cast<const char*>(start) + elements * element_bytes();
    return other;
  }

  Numbers read(const void* caller) const {
    announce(true, caller);
    Numbers numbers(rows * columns);
    each([&](auto& element, long at) { numbers[at] = widened(element); });
    return numbers;
  }
  void write(const Numbers& numbers, const void* caller) const {
    announce(false, caller);
    each([&](auto& element, long at) {
      element = std::remove_reference_t<decltype(element)>(numbers[at]);
    });
  }

 private:
  template <class Visit>
  void each(Visit visit) const {
    with_type(type, [&](auto* typed) {
      typed = static_cast<decltype(typed)>(const_cast<void*>(start));
      for (long j = 0; j < columns; ++j)
        for (long i = 0; i < rows; ++i) visit(typed[i * row_step + j * column_step], i + j * rows);
    });
  }

  void announce(bool reads, const void* caller) const {
    const size_t bytes = element_bytes();
    const bool by_columns = row_step == 1;
    const size_t first = size_t(moved(std::min((rows - 1) * row_step, 0l)).start);
    library_uses({first, labs(by_columns ? column_step : row_step) * bytes,
                  (by_columns ? rows : columns) * bytes, size_t(by_columns ? columns : rows)},
                 reads, !reads, caller);
  }
};

// Returns alpha a b + beta c. If beta is 0, c is not read.
inline Numbers product(double alpha, const Matrix& a, const Matrix& b, double beta, const Matrix& c,
                       const void* caller) {
  library_multiplies(double(a.rows) * a.columns * b.columns, 8 * a.element_bytes());
  const Numbers left = a.read(caller), right = b.read(caller);
  Numbers result = beta ? c.read(caller) : Numbers(c.rows * c.columns);
  const long rows = c.rows, depth = a.columns;
  constexpr long kPanel = 16;  // columns, so that they and one column of a stay in the cache
  for (long first = 0; first < c.columns; first += kPanel) {
    const long last = std::min(first + kPanel, c.columns);
    for (long at = first * rows; at < last * rows; ++at) result[at] *= beta;
    for (long k = 0; k < depth; ++k) {
      for (long j = first; j < last; ++j) {
        const double factor = alpha * right[k + j * depth];
        double* __restrict to = &result[j * rows];
        for (long i = 0; i < rows; ++i) to[i] += factor * left[i + k * rows];
      }
    }
  }
  return result;
}

// alpha or beta. One on the host is read at the call, and one on the device when the work runs.
class Factor {
 public:
  Factor(const void* address, cudaDataType type, bool is_on_device)
      : place_{address, type, 1, 1, 1, 0} {
    if (is_on_device) return;
    value_ = with_type(type, [&](auto* typed) {
      return widened(*static_cast<decltype(typed)>(const_cast<void*>(address)));
    });
    place_.start = nullptr;
  }
  double get(const void* caller) const { return place_.start ? place_.read(caller)[0] : value_; }

 private:
  Matrix place_;
  double value_ = 0;
};

}  // namespace oksim
