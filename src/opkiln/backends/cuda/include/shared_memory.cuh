// A kernel's dynamic shared memory, as a struct.
#pragma once
#include "numeric.h"

namespace ok {

// kPlannedBytes is what the launch asks for. Python works that out and C++ lays the struct out, so
// the compiler checks that the two agree, with no GPU.
template <class Shared, u32 kPlannedBytes>
OK_INLINE Shared& dynamic_shared() {
  static_assert(sizeof(Shared) <= kPlannedBytes, "the plan gives too little shared memory");
  static_assert(alignof(Shared) <= 1024, "dynamic shared memory is aligned to 1024 bytes");
  extern __shared__ __align__(1024) unsigned char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

}  // namespace ok
