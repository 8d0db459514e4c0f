// One output, or one cell of the gradient, at a time. See `pool_one` and `gather_one` in pool.h.
#include "parallel.h"
#include "pool.h"

namespace ok {

template <bool kBackward, class P>
void pool_naive(P pool, i64 count, int channels_last) {
  parallel_for(count, 16, [&](i64 begin, i64 end) {
    for (i64 position = begin; position < end; ++position)
      pool.template one<kBackward>(position, channels_last);
  });
}

}  // namespace ok
