// From sm_90, a launch that is marked `early` starts while the kernel before it still runs. That
// hides the microsecond or two between them. Anywhere else, both of these do nothing.
#pragma once
#include "numeric.h"

namespace ok {

// The next launch may start once every block has said this or ended.
OK_INLINE void let_next_kernel_start() {
#if OK_PTX >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An early kernel must call this, and before it touches memory that an earlier one may still use.
OK_INLINE void wait_for_earlier_kernel() {
#if OK_PTX >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ok
