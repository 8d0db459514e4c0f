// Paddle's own header. It names two of Thrust's classes for iterators that its helpers never use.
#pragma once

namespace opkiln_thrust {
template <class Derived, class Base> class iterator_adaptor;
class iterator_core_access;
}  // namespace opkiln_thrust

#define thrust opkiln_thrust
#include_next "paddle/phi/kernels/funcs/elementwise_base.h"
#undef thrust
