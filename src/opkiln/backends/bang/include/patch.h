// Move a rectangle of a tensor between GDRAM and NRAM, whatever its strides and dtype.
//
// GDRAM is read in the order in which it lies, and each byte once. Transposing, reversing,
// broadcasting and widening 16-bit floats all happen on the chip, where small pieces are cheap. So
// a kernel only ever computes on dense rows of float.
#pragma once
#include <bang.h>

namespace ok {

using i64 = long long;
constexpr float kInfinity = __builtin_inff();

template <class T> __mlu_func__ T smaller(T a, T b) { return b < a ? b : a; }
template <class T> __mlu_func__ T larger(T a, T b) { return b > a ? b : a; }
template <class T> __mlu_func__ T ceil_div(T a, T b) { return (a + b - 1) / b; }

enum Narrow { kNotNarrow, kHalf, kBfloat16 };

struct Element {
  int size;       // in bytes, with all of its channels
  Narrow narrow;  // the 16-bit type that it holds, to be computed on as float

  __mlu_func__ int wide_size() const { return narrow ? 2 * size : size; }
};

struct Patch {
  char* data;
  Element element;
  int rows, columns;
  i64 row_step, column_step;  // in bytes; negative and zero too

  __mlu_func__ int numbers() const { return rows * columns * element.size / 2; }  // of 16 bits
  __mlu_func__ Patch transposed() const {
    return {data, element, columns, rows, column_step, row_step};
  }
};

// A patch as a copy sees it: `count` runs of `length` elements, and how those then lie in NRAM.
struct Runs {
  char* first;
  int count, length;
  i64 run_step, step;
  int origin, row_at, column_at;  // element (r, c) is at origin + r * row_at + c * column_at
  bool is_dense, is_transposed;

  __mlu_func__ explicit Runs(const Patch& p) {
    const int size = p.element.size;
    const int rows = p.row_step ? p.rows : 1, columns = p.column_step ? p.columns : 1;
    const i64 down = larger(p.row_step, -p.row_step),
              across = larger(p.column_step, -p.column_step);
    const bool by_columns = rows > 1 && (columns == 1 || down < across);
    count = by_columns ? columns : rows;
    run_step = by_columns ? across : down;
    length = by_columns ? rows : columns;
    step = by_columns ? down : across;
    row_at = !down ? 0 : by_columns ? size : length * size;
    column_at = !across ? 0 : by_columns ? length * size : size;
    first = p.data;
    origin = 0;
    if (p.row_step < 0) first -= (rows - 1) * down, origin += (rows - 1) * row_at, row_at *= -1;
    if (p.column_step < 0) {
      first -= (columns - 1) * across;
      origin += (columns - 1) * column_at;
      column_at *= -1;
    }
    is_dense = (p.rows == 1 || row_at == p.columns * size) && (p.columns == 1 || column_at == size);
    is_transposed = row_at == size && column_at == p.rows * size && (size == 2 || size == 4);
  }
};

// Start the copy. It is complete after __sync_io().
template <bool kStore>
__mlu_func__ void start_copy(const Patch& p, void* raw) {
  const Runs r(p);
  const int size = p.element.size, run = r.length * size;
  const bool whole_runs = r.length == 1 || r.step == size;
  const int piece = whole_runs ? run : size, last = whole_runs ? 0 : r.length - 1;
  if (whole_runs && (r.count == 1 || r.run_step == run)) {
    if (kStore) __memcpy_async(r.first, raw, r.count * run, NRAM2GDRAM);
    if (!kStore) __memcpy_async(raw, r.first, r.count * run, GDRAM2NRAM);
  } else if (kStore) {
    __memcpy_async(r.first, raw, piece, NRAM2GDRAM, r.step, last, r.run_step, r.count - 1, piece,
                   last, run, r.count - 1);
  } else {
    __memcpy_async(raw, r.first, piece, GDRAM2NRAM, piece, last, run, r.count - 1, r.step, last,
                   r.run_step, r.count - 1);
  }
}
__mlu_func__ void start_load(void* raw, const Patch& p) { start_copy<false>(p, raw); }
__mlu_func__ void start_store(const Patch& p, void* raw) { start_copy<true>(p, raw); }

// Between the order of a copy (`raw`) and dense rows.
template <bool kStore>
__mlu_func__ void rearrange(const Patch& p, const Runs& r, char* raw, char* dense) {
  const int size = p.element.size, row = p.columns * size;
  char *to = kStore ? raw : dense, *from = kStore ? dense : raw;
  const int height = kStore ? p.rows : p.columns, width = kStore ? p.columns : p.rows;
  const int piece = r.column_at == size ? row : size, last = row / piece - 1;
  if (r.is_transposed && size == 4) {
    __bang_transpose((float*)to, (float*)from, height, width);
  } else if (r.is_transposed) {
    __bang_transpose((half*)to, (half*)from, height, width);
  } else if (kStore) {
    __memcpy(raw + r.origin, dense, piece, NRAM2NRAM, r.column_at, last, r.row_at, p.rows - 1,
             piece, last, row, p.rows - 1);
  } else {
    __memcpy(dense, raw + r.origin, piece, NRAM2NRAM, piece, last, row, p.rows - 1, r.column_at,
             last, r.row_at, p.rows - 1);
  }
}

// After the load has arrived: its dense rows, which are in one of the two buffers.
__mlu_func__ float* unpack(const Patch& p, float* raw, float* spare) {
  const Runs r(p);
  float *data = r.is_dense ? raw : spare, *other = r.is_dense ? spare : raw;
  if (!r.is_dense) rearrange<false>(p, r, (char*)raw, (char*)data);
  if (p.element.narrow == kHalf) __bang_half2float(other, (half*)data, p.numbers());
  if (p.element.narrow == kBfloat16) __bang_bfloat162float(other, (bfloat16_t*)data, p.numbers());
  return p.element.narrow ? other : data;
}

// Before the store: its bytes, which are in one of the two buffers.
__mlu_func__ float* pack(const Patch& p, float* values, float* spare) {
  const Runs r(p);
  if (p.element.narrow == kHalf) __bang_float2half_rn((half*)values, values, p.numbers());
  if (p.element.narrow == kBfloat16)
    __bang_float2bfloat16_rn((bfloat16_t*)values, values, p.numbers());
  if (!r.is_dense) rearrange<true>(p, r, (char*)spare, (char*)values);
  return r.is_dense ? values : spare;
}

// The same for a kernel that waits. A store spoils `values`.
__mlu_func__ void load(float* values, const Patch& p, float* spare) {
  const bool moves_once = Runs(p).is_dense == bool(p.element.narrow);
  float *raw = moves_once ? spare : values, *other = moves_once ? values : spare;
  __sync();
  start_load(raw, p);
  __sync();
  unpack(p, raw, other);
}

__mlu_func__ void store(const Patch& p, float* values, float* spare) {
  float* raw = pack(p, values, spare);
  __sync();
  start_store(p, raw);
  __sync();
}

}  // namespace ok
