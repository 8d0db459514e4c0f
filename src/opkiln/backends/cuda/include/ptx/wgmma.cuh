// wgmma: a warpgroup multiplies 64 x 16 by 16 x N on the tensor cores, in the background.
#pragma once
#include "ptx/cluster.cuh"

namespace ok {

// Products start in groups, between a fence and a commit. The groups end in order.
OK_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OK_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most kPending groups are still running.
template <int kPending> OK_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the use of a register across the start or the end of a group.
OK_INLINE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
OK_INLINE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Stores four 8 x 8 matrices from a warp's fragments. Lane 8 i + r gives row r of matrix i, or
// of its transpose.
template <bool kTransposed = false>
OK_INLINE void stmatrix(void* row, const u32 (&words)[4]) {
#define OK_STMATRIX(form)                                                                 \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                          \
               : "r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]),   \
                 "r"(words[3])                                                            \
               : "memory")
  if constexpr (kTransposed) OK_STMATRIX(".trans");
  if constexpr (!kTransposed) OK_STMATRIX("");
#undef OK_STMATRIX
}

// PTX wants every register of an accumulator spelled out, and the other operands numbered after.
// clang-format off
#define OK_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define OK_FIRST_16 OK_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OK_FIRST_24 OK_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define OK_FIRST_32 OK_FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OK_FIRST_40 OK_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OK_FIRST_48 OK_FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OK_FIRST_56 OK_FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define OK_FIRST_64 OK_FIRST_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define OK_FIRST_72 OK_FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define OK_FIRST_80 OK_FIRST_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define OK_FIRST_88 OK_FIRST_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define OK_FIRST_96 OK_FIRST_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define OK_FIRST_104 OK_FIRST_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define OK_FIRST_112 OK_FIRST_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define OK_FIRST_120 OK_FIRST_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define OK_FIRST_128 OK_FIRST_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define OK_BIND_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define OK_BIND_8 OK_BIND_4(0), OK_BIND_4(4)
#define OK_BIND_16 OK_BIND_8, OK_BIND_4(8), OK_BIND_4(12)
#define OK_BIND_24 OK_BIND_16, OK_BIND_4(16), OK_BIND_4(20)
#define OK_BIND_32 OK_BIND_24, OK_BIND_4(24), OK_BIND_4(28)
#define OK_BIND_40 OK_BIND_32, OK_BIND_4(32), OK_BIND_4(36)
#define OK_BIND_48 OK_BIND_40, OK_BIND_4(40), OK_BIND_4(44)
#define OK_BIND_56 OK_BIND_48, OK_BIND_4(48), OK_BIND_4(52)
#define OK_BIND_64 OK_BIND_56, OK_BIND_4(56), OK_BIND_4(60)
#define OK_BIND_72 OK_BIND_64, OK_BIND_4(64), OK_BIND_4(68)
#define OK_BIND_80 OK_BIND_72, OK_BIND_4(72), OK_BIND_4(76)
#define OK_BIND_88 OK_BIND_80, OK_BIND_4(80), OK_BIND_4(84)
#define OK_BIND_96 OK_BIND_88, OK_BIND_4(88), OK_BIND_4(92)
#define OK_BIND_104 OK_BIND_96, OK_BIND_4(96), OK_BIND_4(100)
#define OK_BIND_112 OK_BIND_104, OK_BIND_4(104), OK_BIND_4(108)
#define OK_BIND_120 OK_BIND_112, OK_BIND_4(112), OK_BIND_4(116)
#define OK_BIND_128 OK_BIND_120, OK_BIND_4(120), OK_BIND_4(124)
#define OK_WGMMA_OF(types, width, count, operands)                                                \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #count ", 0;"                               \
               " wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." types " {" OK_FIRST_##count \
               "}, " operands "; }"                                                               \
               : OK_BIND_##count                                                                  \
               : "r"(u32(add)), OK_OPERANDS)
#define OK_WGMMA(width, ...)                                                                  \
  if constexpr (kWidth == width && kSame<T, f16>) OK_WGMMA_OF("f16.f16", width, __VA_ARGS__); \
  if constexpr (kWidth == width && kSame<T, bf16>) OK_WGMMA_OF("bf16.bf16", width, __VA_ARGS__)
// clang-format on

// Starts c = a b, or c += a b with `add`, for a warpgroup's 64 x 16 by 16 x kWidth. The
// operands are descriptors, and each warp holds 16 rows of c as mma.sync does.
template <class T, int kWidth, bool kAKMajor, bool kBKMajor>
OK_INLINE void wgmma_ss(float* c, u64 a, u64 b, bool add) {
  static_assert(kWidth % 16 == 0 && kWidth <= 256);
#define OK_OPERANDS "l"(a), "l"(b), "n"(!kAKMajor), "n"(!kBKMajor)
  OK_WGMMA(16, 8, "%9, %10, add, 1, 1, %11, %12");
  OK_WGMMA(32, 16, "%17, %18, add, 1, 1, %19, %20");
  OK_WGMMA(48, 24, "%25, %26, add, 1, 1, %27, %28");
  OK_WGMMA(64, 32, "%33, %34, add, 1, 1, %35, %36");
  OK_WGMMA(80, 40, "%41, %42, add, 1, 1, %43, %44");
  OK_WGMMA(96, 48, "%49, %50, add, 1, 1, %51, %52");
  OK_WGMMA(112, 56, "%57, %58, add, 1, 1, %59, %60");
  OK_WGMMA(128, 64, "%65, %66, add, 1, 1, %67, %68");
  OK_WGMMA(144, 72, "%73, %74, add, 1, 1, %75, %76");
  OK_WGMMA(160, 80, "%81, %82, add, 1, 1, %83, %84");
  OK_WGMMA(176, 88, "%89, %90, add, 1, 1, %91, %92");
  OK_WGMMA(192, 96, "%97, %98, add, 1, 1, %99, %100");
  OK_WGMMA(208, 104, "%105, %106, add, 1, 1, %107, %108");
  OK_WGMMA(224, 112, "%113, %114, add, 1, 1, %115, %116");
  OK_WGMMA(240, 120, "%121, %122, add, 1, 1, %123, %124");
  OK_WGMMA(256, 128, "%129, %130, add, 1, 1, %131, %132");
#undef OK_OPERANDS
}

// Does the same with a in registers, laid out as mma.sync has it.
template <class T, int kWidth, bool kBKMajor>
OK_INLINE void wgmma_rs(float* c, const u32 (&a)[4], u64 b, bool add) {
  static_assert(kWidth % 16 == 0 && (kWidth <= 128 || kWidth == 192 || kWidth == 256));
#define OK_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(!kBKMajor)
  OK_WGMMA(16, 8, "{%9, %10, %11, %12}, %13, add, 1, 1, %14");
  OK_WGMMA(32, 16, "{%17, %18, %19, %20}, %21, add, 1, 1, %22");
  OK_WGMMA(48, 24, "{%25, %26, %27, %28}, %29, add, 1, 1, %30");
  OK_WGMMA(64, 32, "{%33, %34, %35, %36}, %37, add, 1, 1, %38");
  OK_WGMMA(80, 40, "{%41, %42, %43, %44}, %45, add, 1, 1, %46");
  OK_WGMMA(96, 48, "{%49, %50, %51, %52}, %53, add, 1, 1, %54");
  OK_WGMMA(112, 56, "{%57, %58, %59, %60}, %61, add, 1, 1, %62");
  OK_WGMMA(128, 64, "{%65, %66, %67, %68}, %69, add, 1, 1, %70");
  OK_WGMMA(192, 96, "{%97, %98, %99, %100}, %101, add, 1, 1, %102");
  OK_WGMMA(256, 128, "{%129, %130, %131, %132}, %133, add, 1, 1, %134");
#undef OK_OPERANDS
}

}  // namespace ok
