// The tensors of rms_norm and of its gradient, by their places in Rows.
#pragma once
#include "rows.h"

namespace ok {

constexpr Place<0> kOut;  // y, or x's gradient
constexpr Place<1> kX;
constexpr Place<2> kWeight;
constexpr Place<3> kGrad;

}  // namespace ok
