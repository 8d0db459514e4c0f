// Threads share out the matrices. Two sums side by side halve the chain of additions.
#include "diagonals.h"
#include "parallel.h"

namespace ok {

constexpr i64 kCostOfALine = 8;  // in elements of simple work

template <class D>
void trace(D diagonals) {
  using Sum = Carry<typename D::Value>;
  parallel_for(diagonals.batch.count, kCostOfALine * diagonals.length, [&](i64 begin, i64 end) {
    for (i64 position = begin; position < end; ++position) {
      auto diagonal = diagonals[position];
      Sum even = {}, odd = {};
      i64 i = 0;
      for (; i + 1 < diagonals.length; i += 2) {
        even = even + promote<Sum>(diagonal.get(i));
        odd = odd + promote<Sum>(diagonal.get(i + 1));
      }
      if (i < diagonals.length) even = even + promote<Sum>(diagonal.get(i));
      diagonal.set_sum(promote<typename D::Value>(even + odd));
    }
  });
}

// The matrices have been filled with zeros.
template <class D>
void trace_grad(D diagonals) {
  parallel_for(diagonals.batch.count, kCostOfALine * diagonals.length, [&](i64 begin, i64 end) {
    for (i64 position = begin; position < end; ++position) {
      auto diagonal = diagonals[position];
      for (i64 i = 0; i < diagonals.length; ++i) diagonal.spread_to(i);
    }
  });
}

}  // namespace ok
