// Copies x, unless it holds a negative number.
#include "refusal.h"

namespace ok {

int fussy(float* y, const float* x, long long n) {
  for (long long i = 0; i < n; ++i) {
    if (x[i] < 0) return refuse("element %lld is negative", i);
  }
  __builtin_memcpy(y, x, n * sizeof(float));
  return 0;
}

}  // namespace ok
