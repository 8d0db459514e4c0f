// A thread keeps its entries of the tables in registers, and turns the same columns of kHeads
// heads.
//
// The pointwise kernel reads two bytes of the tables for each byte of x. They come from the L2
// cache, but at memory's full rate that is about all that the cache can give. This kernel also
// copies the columns that are not turned, so a partly turned row is still read in one go.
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

// `rows` has a position for each group of kHeads rows, which lie `head_steps` apart in y and x.
// A row has a thread for each two vectors. Its first 2 * half columns are turned, and 2 * rest not.
template <int kThreads, int kWidth, int kHeads, bool kInterleaved, class F, class Space, class Y,
          class X, class Cos, class Sin, class Index = typename Space::Index>
__global__ void __launch_bounds__(kThreads)
    rope_heads(Y* y, const X* x, const Cos* cos, const Sin* sin, Space rows,
               Divisor<Index> threads_of_row, Array<Index, 2> head_steps, Index half, Index rest) {
  static_assert(!kInterleaved || kWidth % 2 == 0, "a vector must hold whole pairs");
  Index thread = Index(blockIdx.x) * kThreads + threadIdx.x, row = threads_of_row.divide(thread);
  if (row >= rows.count) return;
  Index column = (thread - row * threads_of_row.value) * kWidth;
  bool turns = column < half;
  Index first = turns ? column : column + half, apart = turns ? half : rest;
  auto offsets = rows.offsets(row);

  // Issue every load.
  Halves<X, kWidth> inputs[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h)
    inputs[h] = inputs[h].load(x + (offsets[1] + h * head_steps[1] + first), apart);
  Halves<Cos, kWidth> c = {};
  Halves<Sin, kWidth> s = {};
  if (turns)
    c = c.load(cos + (offsets[2] + first), apart), s = s.load(sin + (offsets[3] + first), apart);

  // Turn each head's pairs, and store them.
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    Array<Wide<Y>, kWidth> results[2];
#pragma unroll
    for (int pair = 0; pair < kWidth; ++pair) {
      int i = kInterleaved ? 2 * pair : pair, j = i + (kInterleaved ? 1 : kWidth);
      Wide<Y>&y1 = results[i / kWidth][i % kWidth], &y2 = results[j / kWidth][j % kWidth];
      y1 = inputs[h][i], y2 = inputs[h][j];
      if (turns) F{}(y1, y2, inputs[h][i], inputs[h][j], c[i], c[j], s[i], s[j]);
    }
    Y* to = y + (offsets[0] + h * head_steps[0] + first);
    Vector<Y, kWidth>::pack(results[0]).store(to);
    Vector<Y, kWidth>::pack(results[1]).store(to + apart);
  }
}

}  // namespace ok
