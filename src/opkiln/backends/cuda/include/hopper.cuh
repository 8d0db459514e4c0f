// The tile vocabulary of sm_90a.
//
// Everything is built from one shape: a Slab of 16-bit elements in shared memory, 64 to a row.
#pragma once
#include "hopper_instructions.cuh"

namespace ok {

// A position in a circular queue of stages, and the parity of the lap.
template <int kStages>
struct Ring {
  int stage = 0;
  u32 phase = 0;
  OK_INLINE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

OK_INLINE void sync_warpgroup(int group) { sync_at<128>(group + 1); }

// Rows of 128 bytes, whose 16-byte chunks are permuted by the row: the swizzle that TMA writes and
// wgmma reads. An operand's rows are its lines if kAlongInner, and else its steps along k.
template <class T, int kRows>
struct alignas(1024) Slab {
  T elements[kRows][64];

  OK_INLINE T* at(int row, int column) { return &elements[row][column ^ row % 8 * 8]; }

  // The map's box must be one Slab.
  template <bool kAlongInner, int kCluster>
  OK_INLINE void fetch(const TensorMap& map, Barrier& filled, int line, int k, int matrix) {
    map.fetch<kCluster>(this, filled, kAlongInner ? k : line, kAlongInner ? line : k, matrix);
  }

  // How wgmma finds 16 steps along k, in units of 16 bytes: the start, the distance to the next
  // Slab of lines, the distance between groups of 8 rows, and the 128-byte swizzle.
  template <bool kAlongInner>
  OK_INLINE u64 descriptor(int step, int first_row = 0) const {
    u32 start = (shared_address(this) & 0x3ffff) / 16 + first_row * 8;
    start += step * (kAlongInner ? 2 : 128);
    return u64(1) << 62 | u64(1024 / 16) << 32 | (start + (sizeof(Slab) / 16 << 16));
  }
};

template <class T> using Square = Slab<T, 64>;

// A warpgroup's 64 x kWidth sums.
template <class T, int kWidth>
struct Accumulator {
  float values[kWidth / 2];

  // Where this thread's value e lies.
  static OK_INLINE int row(int e) {
    return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + e / 2 % 2 * 8;
  }
  static OK_INLINE int column(int e) { return e / 4 * 8 + threadIdx.x % 4 * 2 + e % 2; }

  // Starts sums = a b, or sums += a b with `add`. b's lines may go on in the Slabs after it.
  template <bool kAAlongInner, bool kBAlongInner, int kRows>
  OK_INLINE void multiply(const Square<T>& a, const Slab<T, kRows>& b, bool add) {
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<T, kWidth, kAAlongInner, kBAlongInner>(
          values, a.template descriptor<kAAlongInner>(step),
          b.template descriptor<kBAlongInner>(step), add || step);
    }
    commit_products();
  }

  // Call this after waiting for the products: it keeps the compiler from reading the sums earlier.
  OK_INLINE void settle() {
#pragma unroll
    for (float& value : values) pin(value);
  }
};

}  // namespace ok
