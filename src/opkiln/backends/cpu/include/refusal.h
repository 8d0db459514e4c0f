// A CPU kernel can refuse the data that it is given, by returning `refuse(...)` where it would
// return 0. The call then raises an OpkilnError, and the plan's later steps do not run.
#pragma once

namespace ok {

static thread_local char refusal[256];

// The arguments are those of printf.
template <class... Values>
int refuse(const char* format, Values... values) {
  __builtin_snprintf(refusal, sizeof(refusal), format, values...);
  return 1;
}

}  // namespace ok
