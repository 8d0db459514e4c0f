// The formulas as they are written, one element at a time on one thread.
#include "places.h"

namespace ok {

template <class Row>
double inverse_root(Row row, i64 length, double eps) {
  double squares = 0;
  for (i64 i = 0; i < length; ++i) squares += double(row.get(kX, i)) * row.get(kX, i);
  return 1 / __builtin_sqrt(squares / length + eps);
}

template <class Rows>
void rms_norm_naive(Rows rows, Wide<typename Rows::Stored> eps) {
  for (i64 position = 0; position < rows.space.count; ++position) {
    auto row = rows[position];
    double r = inverse_root(row, rows.length, eps);
    for (i64 i = 0; i < rows.length; ++i)
      row.set(kOut, i, row.get(kX, i) * r * row.get(kWeight, i));
  }
}

template <class Rows, class T = typename Rows::template StoredAt<kWeight>>
void rms_norm_grad_naive(Rows rows, Wide<T> eps, T* dw, double* sums) {
  for (i64 i = 0; i < rows.length; ++i) sums[i] = 0;
  for (i64 position = 0; position < rows.space.count; ++position) {
    auto row = rows[position];
    double r = inverse_root(row, rows.length, eps), dot = 0;
    for (i64 i = 0; i < rows.length; ++i)
      dot += row.get(kX, i) * r * row.get(kGrad, i) * row.get(kWeight, i);
    for (i64 i = 0; i < rows.length; ++i) {
      double u = row.get(kX, i) * r, g = row.get(kGrad, i);
      row.set(kOut, i, r * (g * row.get(kWeight, i) - u * dot / rows.length));
      sums[i] += g * u;
    }
  }
  for (i64 i = 0; i < rows.length; ++i) dw[i] = narrow<T>(sums[i]);
}

}  // namespace ok
