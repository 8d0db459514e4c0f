// The tensors of softmax and of its gradient, for the CPU kernels that serve both.
#pragma once
#include "rows.h"

namespace ok {

constexpr Place<0> kOut;
constexpr Place<1> kX, kDy;  // the first input of the forward pass, and of the gradient
constexpr Place<2> kY;       // the gradient's second input

}  // namespace ok
