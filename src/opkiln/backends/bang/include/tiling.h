// Cut the first two dimensions of some tensors into tiles. steps.py builds these structs.
#pragma once
#include "patch.h"

namespace ok {

constexpr int kRank = 18;

struct Place {
  i64 batch, row, column;
  int rows, columns;
};

// Dimension 0 is across a tile and 1 is down it; the rest are the batch.
struct Tiling {
  i64 sizes[kRank];
  i64 batches;
  int rank, columns, rows;  // the last two of a tile

  // A dimension of size 0 still has one tile, in which a sum is 0.
  __mlu_func__ i64 across() const { return larger(1ll, ceil_div<i64>(sizes[0], columns)); }
  __mlu_func__ i64 down() const { return larger(1ll, ceil_div<i64>(sizes[1], rows)); }
  __mlu_func__ i64 count() const { return across() * down() * batches; }

  __mlu_func__ Place at(i64 batch, i64 row, i64 column) const {
    return {batch, row, column, int(smaller<i64>(rows, sizes[1] - row)),
            int(smaller<i64>(columns, sizes[0] - column))};
  }
  __mlu_func__ Place at(i64 tile) const {
    return at(tile / across() / down(), tile / across() % down() * rows, tile % across() * columns);
  }
};

struct Tensor {
  char* data;
  i64 start, steps[kRank];  // in bytes
  Element element;

  __mlu_func__ Patch patch(const Tiling& tiling, const Place& place) const {
    i64 offset = start + place.column * steps[0] + place.row * steps[1], batch = place.batch;
    for (int dim = 2; dim < tiling.rank && batch; batch /= tiling.sizes[dim++])
      offset += batch % tiling.sizes[dim] * steps[dim];
    return {data + offset, element, place.rows, place.columns, steps[1], steps[0]};
  }
};

// The outputs of a kernel and then its inputs.
template <int kCount>
struct Tensors {
  Tiling tiling;
  Tensor tensors[kCount];

  __mlu_func__ Patch patch(int tensor, const Place& place) const {
    return tensors[tensor].patch(tiling, place);
  }
};

}  // namespace ok
