// Programmatic dependent launch. From sm_90, a Launch that is marked `early` starts while the
// kernel before it still runs, which hides the microsecond or two between them. On older cards,
// both functions do nothing.
#pragma once
#include "numeric.h"

namespace ok {

// The next launch may start once every block has called this or ended.
OK_INLINE void launch_dependents() {
#if OK_PTX >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An early kernel must call this before it touches memory that the previous kernel may still use.
OK_INLINE void wait_for_previous_grid() {
#if OK_PTX >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ok
