// Named wrappers for mma.sync, ldmatrix and cp.async. They need sm_80.
//
// Operands are spread over a warp as PTX defines. With g = lane / 4 and t = lane % 4:
//
//   16-bit a[i]   row g + 8 (i % 2), columns 2t and 2t + 1, plus 8 (i / 2)
//   16-bit b[i]   column g, rows 2t and 2t + 1, plus 8 i
//   tf32 a[i]     row g + 8 (i % 2), column t + 4 (i / 2)
//   tf32 b[i]     column g, row t + 4 i
//   c[i]          row g + 8 (i / 2), column 2t + i % 2
#pragma once
#include "numeric.h"

namespace ok {

#define OK_MMA(shape_and_types)                                         \
  asm volatile("mma.sync.aligned." shape_and_types                      \
               " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// nvcc also compiles a file for the host, where __CUDA_ARCH__ is not defined.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kBeforeAmpere = true;
#else
constexpr bool kBeforeAmpere = false;
#endif

// c += a b, for a 16x16 tile of T (f16 or bf16) times a 16x8 tile. The whole warp must call it.
template <class T>
OK_INLINE void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  static_assert(kSame<T, f16> || kSame<T, bf16>, "m16n8k16 takes f16 or bf16");
  if constexpr (kBeforeAmpere) {
    static_assert(kSame<T, f16> || !kBeforeAmpere, "sm_75 has tensor cores only for f16");
#pragma unroll
    for (int half = 0; half < 2; ++half) {  // sm_75 takes 8 terms at a time.
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
          "{%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
  } else if constexpr (kSame<T, f16>) {
    OK_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    OK_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  }
}

// The same for 16x8 times 8x8 in tf32. The 13 lowest bits of each operand are ignored.
OK_INLINE void mma_m16n8k8_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  OK_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

// A float rounded to tf32: to nearest, ties away from zero.
OK_INLINE u32 to_tf32(float x) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}

#define OK_LDMATRIX(count, operands, ...)                                          \
  if constexpr (kTransposed) {                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8." count ".trans.shared.b16 " operands \
                 : __VA_ARGS__                                                     \
                 : "r"(address)                                                    \
                 : "memory");                                                      \
  } else {                                                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8." count ".shared.b16 " operands       \
                 : __VA_ARGS__                                                     \
                 : "r"(address)                                                    \
                 : "memory");                                                      \
  }

// Load 1, 2 or 4 matrices of 8x8 16-bit elements from shared memory. Lane 8i + r gives the address
// of row r of matrix i, and registers[i] gets row g, columns 2t and 2t + 1, of it or its transpose.
template <bool kTransposed = false, int kMatrices>
OK_INLINE void ldmatrix(u32 (&registers)[kMatrices], const void* row) {
  u32 address = __cvta_generic_to_shared(row);
  if constexpr (kMatrices == 1) {
    OK_LDMATRIX("x1", "{%0}, [%1];", "=r"(registers[0]))
  } else if constexpr (kMatrices == 2) {
    OK_LDMATRIX("x2", "{%0,%1}, [%2];", "=r"(registers[0]), "=r"(registers[1]))
  } else {
    static_assert(kMatrices == 4, "ldmatrix loads 1, 2 or 4");
    OK_LDMATRIX("x4", "{%0,%1,%2,%3}, [%4];", "=r"(registers[0]), "=r"(registers[1]),
                "=r"(registers[2]), "=r"(registers[3]))
  }
}

// Start to copy kBytes (4, 8 or 16) from global to shared memory: `source_bytes` of them, then
// zeros.
template <int kBytes>
OK_INLINE void cp_async(void* to, const void* from, int source_bytes = kBytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "cp.async copies 4, 8 or 16 bytes");
  u32 address = __cvta_generic_to_shared(to);
  if constexpr (kBytes == 16) {  // only this size may bypass L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(kBytes), "r"(source_bytes)
                 : "memory");
  }
}

// Close a group of this thread's copies.
OK_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait until at most kPending of this thread's groups are in flight. Other threads see the data
// after a barrier.
template <int kPending>
OK_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#undef OK_MMA
#undef OK_LDMATRIX

}  // namespace ok
