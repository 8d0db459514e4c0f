// One launch turns a row's first columns and copies the rest, so a partly turned row is read in one
// go. The pointwise kernel needs two launches for it, and each fetches sectors that it half uses.
//
// The tables are read again for every head, but from the cache. To keep them in registers for
// several heads gains nothing.
#include "indexing.h"
#include "rope.h"
#include "vector.cuh"

namespace ok {

// Two vectors of one row, at the same place in the two halves of a run of columns.
template <class T, int kWidth>
struct Halves {
  Vector<T, kWidth> halves[2];

  template <class Index>
  static OK_INLINE Halves load(const T* first, Index apart) {
    return {Vector<T, kWidth>::load(first), Vector<T, kWidth>::load(first + apart)};
  }
  OK_INLINE Wide<T> operator[](int i) const { return halves[i / kWidth].unpack()[i % kWidth]; }
};

// A row has a thread for each two vectors. Its first 2 * half columns are turned, and 2 * rest not.
template <int kThreads, int kWidth, bool kInterleaved, class F, class Space, class Y, class X,
          class Cos, class Sin, class Index = typename Space::Index>
__global__ void __launch_bounds__(kThreads)
    rope_rows(Y* y, const X* x, const Cos* cos, const Sin* sin, Space rows,
              Divisor<Index> threads_of_row, Index half, Index rest) {
  static_assert(!kInterleaved || kWidth % 2 == 0, "a vector must hold whole pairs");
  Index thread = Index(blockIdx.x) * kThreads + threadIdx.x, row = threads_of_row.divide(thread);
  if (row >= rows.count) return;
  Index column = (thread - row * threads_of_row.value) * kWidth;
  bool turns = column < half;
  Index first = turns ? column : column + half, apart = turns ? half : rest;
  auto offsets = rows.offsets(row);

  // Issue every load.
  auto own = Halves<X, kWidth>::load(x + (offsets[1] + first), apart);
  Halves<Cos, kWidth> c = {};
  Halves<Sin, kWidth> s = {};
  if (turns)
    c = c.load(cos + (offsets[2] + first), apart), s = s.load(sin + (offsets[3] + first), apart);

  // Turn the pairs, and store them.
  Array<Wide<Y>, kWidth> results[2];
#pragma unroll
  for (int pair = 0; pair < kWidth; ++pair) {
    int i = kInterleaved ? 2 * pair : pair, j = i + (kInterleaved ? 1 : kWidth);
    Wide<Y>&y1 = results[i / kWidth][i % kWidth], &y2 = results[j / kWidth][j % kWidth];
    y1 = own[i], y2 = own[j];
    if (turns) F{}(y1, y2, own[i], own[j], c[i], c[j], s[i], s[j]);
  }
  Y* to = y + (offsets[0] + first);
  Vector<Y, kWidth>::pack(results[0]).store(to);
  Vector<Y, kWidth>::pack(results[1]).store(to + apart);
}

}  // namespace ok
