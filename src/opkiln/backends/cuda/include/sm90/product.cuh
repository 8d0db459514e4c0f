// A warpgroup's products of whole tiles. Each of its four warps holds 16 rows of the accumulator.
//
// A product only starts here. Before reading its result, call wgmma_wait and then fence_operands.
#pragma once
#include "accumulator.cuh"
#include "sm90/tile.cuh"

namespace ok {

// Keeps the compiler from moving a use of the accumulator across the start or end of a product.
template <int kColumns>
OK_INLINE void fence_operands(Accumulator<16, kColumns>& accumulator) {
  accumulator.each([](float& x, int, int) { fence_operand(x); });
}

// An accumulator rounded to 16 bits. It can be stored, or be the A operand of another product.
template <class T, int kColumns>
struct RegisterTile {
  using Element = T;
  Vector<T, 8> at[kColumns / 16];

  OK_INLINE explicit RegisterTile(const Accumulator<16, kColumns>& accumulator) {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      at[k] = Vector<T, 8>::pack(accumulator.tile(16 * k));
#pragma unroll
      for (u32& word : at[k].words.at) fence_operand(word);
    }
  }
};

// Starts c = a b, or c += a b with `add`, over kDepth steps of k. Both operands are in shared
// memory ("ss"), and the warpgroup takes the 64 rows of a from `first_row` on.
template <int kDepth, bool kAKMajor, bool kBKMajor, int kColumns, class A, class B>
OK_INLINE void start_gemm_ss(Accumulator<16, kColumns>& c, const A& a, int first_row, const B& b,
                             bool add = false) {
  static_assert(kDepth % 16 == 0, "one wgmma takes 16 steps of k");
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    wgmma_ss<typename A::Element, kColumns, kAKMajor, kBKMajor>(
        c.at[0][0], a.template descriptor<kAKMajor>(step, first_row),
        b.template descriptor<kBKMajor>(step), add || step > 0);
  }
  wgmma_commit();
}

// Starts c += a b, with a in registers and an MN-major b in shared memory ("rs").
template <class T, int kDepth, int kColumns, int kPadded>
OK_INLINE void start_gemm_rs(Accumulator<16, kColumns>& c, const RegisterTile<T, kDepth>& a,
                             const SharedTile<T, kDepth, kPadded>& b) {
  static_assert(kColumns <= kPadded, "b must have all the columns of c");
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    wgmma_rs<T, kColumns, false>(c.at[0][0], a.at[step].words.at,
                                 b.template descriptor<false>(step), true);
  }
  wgmma_commit();
}

}  // namespace ok
