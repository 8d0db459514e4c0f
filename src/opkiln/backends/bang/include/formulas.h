// Elementary functions on vectors of float, from the hardware's exact units.
//
// The __bang_active_* tables are good to 1% and clamp their inputs, so none is used.
#pragma once
#include "patch.h"

namespace ok {

constexpr float kLog2E = 1.44269504f;

// y = e^(scale x)
__mlu_func__ void exponential(float* y, const float* x, int n, float scale = 1.0f) {
  __bang_mul_scalar(y, x, scale * kLog2E, n);
  __bang_pow2(y, y, n);
}

__mlu_func__ void sigmoid(float* y, const float* x, int n) {
  exponential(y, x, n, -1.0f);
  __bang_add_scalar(y, y, 1.0f, n);
  __bang_recip(y, y, n);
}

// y = mask ? x : 0, by its bits, since a product would make NaN of infinity. It spoils the mask.
__mlu_func__ void keep_where(float* y, const float* x, float* mask, int n) {
  __bang_float2int32((int32_t*)mask, mask, n, 0);
  __bang_mul_scalar((int32_t*)mask, (int32_t*)mask, -1, n);
  __bang_band((int8_t*)y, (const int8_t*)x, (int8_t*)mask, 4 * n);
}

// y = max(x, bound), where a NaN on either side wins.
__mlu_func__ void at_least(float* y, const float* x, float bound, float* spare, int n) {
  __bang_write_value(spare, n, bound);
  __bang_nan_maximum(y, x, spare, n);
}

// The slope of silu, s (1 + x (1 - s)), given s = sigmoid(x).
__mlu_func__ void silu_slope(float* y, const float* x, const float* s, int n) {
  __bang_fusion(FUSION_FMA, y, s, -1.0f, 1.0f, n);
  __bang_fusion(FUSION_FMA, y, y, x, 1.0f, n, n);
  __bang_mul(y, y, s, n);
}

// The normal distribution at x, by the same fit as `Normal` in elementary.h.
__mlu_func__ void normal(float* probability, float* density, const float* x, float* t, int n) {
  const float fit[] = {0.028784736f, -0.0523691537f, -0.058703554f, 0.0607671705f, 0.241730417f,
                       0.373019609f, 0.387135055f,   0.303948599f,  0.18882129f};
  float *tail = probability, *bell = density;
  __bang_abs(t, x, n);
  __bang_fusion(FUSION_FMA, t, t, 0.25f, 1.0f, n);
  __bang_recip(t, t, n);
  __bang_sub_scalar(bell, t, 0.5f, n);
  __bang_write_value(tail, n, fit[0]);
  for (int i = 1; i < 9; ++i) __bang_fusion(FUSION_FMA, tail, tail, bell, fit[i], n, n);
  __bang_square(bell, x, n);
  exponential(bell, bell, n, -0.5f);
  __bang_mul(tail, tail, t, n);
  __bang_mul(tail, tail, bell, n);
  __bang_mul_scalar(density, bell, 0.39894228f, n);
  __bang_gt_scalar(t, x, 0.0f, n);
  __bang_sub(probability, tail, t, n);  // |tail - 1| where x > 0
  __bang_abs(probability, probability, n);
}

}  // namespace ok
