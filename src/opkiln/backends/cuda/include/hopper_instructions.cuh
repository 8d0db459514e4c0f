// Named wrappers for the instructions of sm_90a: barriers, the copy engine (TMA) and warpgroup
// products (wgmma). Kernels use them through hopper.cuh.
#pragma once
#include "cluster.cuh"

namespace ok {

// Counts arrivals and bytes in shared memory. Its phase flips when all that it expects has come.
struct Barrier {
  u64 state;

  OK_INLINE void initialize(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  // Arrives, and announces bytes that the copy engine will bring.
  OK_INLINE void expect(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  template <int kCluster>
  OK_INLINE void arrive_in(u32 rank) {
    if constexpr (kCluster == 1) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                   : "memory");
    } else {
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(this, rank))
                   : "memory");
    }
  }

  // Waits for the end of the phase with this parity. A fresh barrier counts phase 1 as ended.
  OK_INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::
            "r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

OK_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Ordinary stores to shared memory need this before the copy engine or wgmma may read them.
OK_INLINE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The block's barriers 1 to 15. Each opens once kThreads have arrived, whether they wait or not.
template <int kThreads> OK_INLINE void sync_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}
template <int kThreads> OK_INLINE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kCluster>
OK_INLINE void sync_cluster() {
  __syncthreads();
  if constexpr (kCluster > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A warpgroup that only asks for copies hands its registers to those that multiply.
template <int N> OK_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N> OK_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

// Stores four 8 x 8 matrices from a warp's fragments. Lane 8 i + r gives row r of matrix i.
OK_INLINE void stmatrix(void* row, const u32 (&words)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// The driver's description of a three-dimensional tensor, for copies of one box at a time.
struct alignas(64) TensorMap {
  u64 opaque[16];

  OK_INLINE void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }

  // What lies outside the tensor arrives as zeros. With kCluster > 1, every block gets a copy.
  template <int kCluster>
  OK_INLINE void fetch(void* to, Barrier& filled, int x, int y, int z) const {
    if constexpr (kCluster == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
              "r"(shared_address(to)),
          "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&filled))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
          "l"(this), "r"(x), "r"(y), "r"(z), "r"(shared_address(&filled)),
          "h"(u16((1 << kCluster) - 1))
          : "memory");
    }
  }

  // What would land outside the tensor is dropped, but only in whole units of 16 bytes.
  OK_INLINE void store(const void* from, int x, int y, int z) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::
            "l"(this),
        "r"(x), "r"(y), "r"(z), "r"(shared_address(from))
        : "memory");
  }
};

// Plain runs of bytes, which start and end on 16.
OK_INLINE void fetch_bytes(void* to, Barrier& filled, const void* from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&filled))
      : "memory");
}

// A store that adds to what is there, atomically for each float.
OK_INLINE void store_adding(float* to, const void* from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

// The same from registers, for 16 bytes.
OK_INLINE void add_four(void* to, const float (&four)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(four[0]),
               "f"(four[1]), "f"(four[2]), "f"(four[3])
               : "memory");
}

// Waits until at most kPending of this thread's stores still read shared memory.
template <int kPending> OK_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Products start in batches, and run while the threads go on. Batches end in order.
OK_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OK_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending> OK_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the use of a register to the other side of a batch's start or end.
OK_INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
OK_INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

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
#define OK_BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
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

// Starts sums = a b, or sums += a b with `add`, for a warpgroup's 64 x 16 by 16 x kWidth. The
// operands are descriptors, and each warp holds 16 rows of the sums as mma.sync does.
template <class T, int kWidth, bool kAAlongInner, bool kBAlongInner>
OK_INLINE void wgmma(float* sums, u64 a, u64 b, bool add) {
  static_assert((kWidth % 32 == 0 && kWidth <= 256) || kWidth == 144 || kWidth == 176);
#define OK_OPERANDS "l"(a), "l"(b), "n"(!kAAlongInner), "n"(!kBAlongInner)
  OK_WGMMA(32, 16, "%17, %18, add, 1, 1, %19, %20");
  OK_WGMMA(64, 32, "%33, %34, add, 1, 1, %35, %36");
  OK_WGMMA(96, 48, "%49, %50, add, 1, 1, %51, %52");
  OK_WGMMA(128, 64, "%65, %66, add, 1, 1, %67, %68");
  OK_WGMMA(144, 72, "%73, %74, add, 1, 1, %75, %76");
  OK_WGMMA(160, 80, "%81, %82, add, 1, 1, %83, %84");
  OK_WGMMA(176, 88, "%89, %90, add, 1, 1, %91, %92");
  OK_WGMMA(192, 96, "%97, %98, add, 1, 1, %99, %100");
  OK_WGMMA(224, 112, "%113, %114, add, 1, 1, %115, %116");
  OK_WGMMA(256, 128, "%129, %130, add, 1, 1, %131, %132");
#undef OK_OPERANDS
}

// The same with a in registers, again as mma.sync has it.
template <class T, int kWidth, bool kBAlongInner>
OK_INLINE void wgmma_from_registers(float* sums, const u32 (&a)[4], u64 b, bool add) {
  static_assert(kWidth % 64 == 0 && kWidth <= 256);
#define OK_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(!kBAlongInner)
  OK_WGMMA(64, 32, "{%33, %34, %35, %36}, %37, add, 1, 1, %38");
  OK_WGMMA(128, 64, "{%65, %66, %67, %68}, %69, add, 1, 1, %70");
  OK_WGMMA(192, 96, "{%97, %98, %99, %100}, %101, add, 1, 1, %102");
  OK_WGMMA(256, 128, "{%129, %130, %131, %132}, %133, add, 1, 1, %134");
#undef OK_OPERANDS
}

}  // namespace ok
