// The hooks of the compiler's own checks, which know what an address does not show: a type's
// alignment, an array's bounds, and the range of a cast or a shift.
#pragma once
#include "checker.h"

namespace oksim {

// The compiler lays these out.
struct SourceLocation {
  const char* file;
  u32 line, column;
};
struct TypeDescription {
  unsigned short kind, info;
  char name[1];
};
struct Mismatch {
  SourceLocation location;
  const TypeDescription* type;
  u8 log_alignment;
};
struct BadIndex {
  SourceLocation location;
  const TypeDescription *array, *index;
};

OKSIM_EXPORT void __ubsan_handle_type_mismatch_v1(const Mismatch* what, uintptr_t address) {
  // A thread's own arrays live in registers on a GPU, where they have no address to misalign.
  // No access is wider than 16 bytes, so a type that asks for more alignment works without it.
  const size_t alignment = std::min<size_t>(size_t(1) << what->log_alignment, 16);
  if (in_kernel() && !on_running_stack(address) && address % alignment)
    fail_misaligned(address, alignment, OKSIM_CALLER);
}

// Only a warning, since tile[0][i] may stay inside the array. If it does not, an error follows.
OKSIM_EXPORT void __ubsan_handle_out_of_bounds(const BadIndex* what, uintptr_t index) {
  Finding finding{"out-of-bounds", kWarning, OKSIM_CALLER};
  if (!checking || !report.is_new(finding)) return;
  long long value = what->index->info == (5 << 1 | 1) ? int(index) : index;  // 11 describes `int`
  report.add(finding,
             who() + format(" uses index %lld in an array of type %s", value,
                            static_cast<const char*>(what->array->name)),
             "check the index against the array's size");
}

// rewrite.py gives casts and shifts the device's results where it can tell one. These are the rest.
OKSIM_COLD inline void tell_of_other_result(uintptr_t site, const std::string& what,
                                            const char* hint) {
  Finding finding{"unsupported", kWarning, site};
  if (checking && report.is_new(finding))
    report.add(finding, who() + " " + what + ", and the simulator's result differs from a GPU's",
               hint);
}

OKSIM_EXPORT void __ubsan_handle_float_cast_overflow(const void*, uintptr_t) {
  tell_of_other_result(OKSIM_CALLER, "implicitly converts a float that does not fit an integer",
                       "write the cast, as in (int)x, which then saturates as on a GPU");
}

OKSIM_EXPORT void __ubsan_handle_shift_out_of_bounds(const void*, uintptr_t, uintptr_t) {
  tell_of_other_result(OKSIM_CALLER, "shifts a number by its whole width or more",
                       "write x = x << n, which then gives 0 as on a GPU");
}

}  // namespace oksim
