// The tile vocabulary of sm_90a: barriers, the copy engine (TMA) and warpgroup products (wgmma).
//
// Everything is built from one shape: a Square of 64 x 64 16-bit elements in shared memory.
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

// A position in a circular queue of stages, and the parity of the lap.
template <int kStages>
struct Ring {
  int stage = 0;
  u32 phase = 0;
  OK_INLINE void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

OK_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
OK_INLINE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
OK_INLINE void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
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

// Wait until at most kPending of this thread's stores still read shared memory, or its products
// run.
template <int kPending> OK_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}
template <int kPending> OK_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The driver's description of a three-dimensional tensor, for copies of one Square at a time.
struct alignas(64) TensorMap {
  u64 opaque[16];
  OK_INLINE void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }
};

// Stores four 8 x 8 matrices from a warp's fragments. Lane 8 i + r gives row r of matrix i.
OK_INLINE void stmatrix(void* row, const u32 (&words)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// 64 rows of 128 bytes, whose 16-byte chunks are permuted by the row: the swizzle that TMA writes
// and wgmma reads. An operand's rows are its lines if kAlongInner, and else its steps along k.
template <class T>
struct alignas(1024) Square {
  T elements[64][64];

  OK_INLINE T* at(int row, int column) { return &elements[row][column ^ row % 8 * 8]; }

  // What lies outside the tensor arrives as zeros. With kCluster > 1, every block gets a copy.
  template <bool kAlongInner, int kCluster>
  OK_INLINE void fetch(const TensorMap& map, Barrier& filled, int line, int k, int matrix) {
    int x = kAlongInner ? k : line, y = kAlongInner ? line : k;
    if constexpr (kCluster == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
              "r"(shared_address(this)),
          "l"(&map), "r"(x), "r"(y), "r"(matrix), "r"(shared_address(&filled))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(this)),
          "l"(&map), "r"(x), "r"(y), "r"(matrix), "r"(shared_address(&filled)),
          "h"(u16((1 << kCluster) - 1))
          : "memory");
    }
  }

  // What would land outside the tensor is dropped.
  OK_INLINE void store(const TensorMap& map, int x, int y, int matrix) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::
            "l"(&map),
        "r"(x), "r"(y), "r"(matrix), "r"(shared_address(this))
        : "memory");
  }

  // How wgmma finds 16 steps along k, in units of 16 bytes: the start, the distance to the next
  // Square of lines, the distance between groups of 8 rows, and the 128-byte swizzle.
  template <bool kAlongInner>
  OK_INLINE u64 descriptor(int step) const {
    u32 start = (shared_address(this) & 0x3ffff) / 16 + step * (kAlongInner ? 2 : 128);
    return u64(1) << 62 | u64(1024 / 16) << 32 | (start + (sizeof(Square) / 16 << 16));
  }
};

// PTX wants every register of an accumulator spelled out.
// clang-format off
#define OK_FIRST_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OK_FIRST_64 OK_FIRST_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OK_FIRST_96 OK_FIRST_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define OK_FIRST_128 OK_FIRST_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, " \
  "%127"
#define OK_BIND_4(i) "+f"(values[i]), "+f"(values[i + 1]), "+f"(values[i + 2]), "+f"(values[i + 3])
#define OK_BIND_16(i) OK_BIND_4(i), OK_BIND_4(i + 4), OK_BIND_4(i + 8), OK_BIND_4(i + 12)
#define OK_BIND_32(i) OK_BIND_16(i), OK_BIND_16(i + 16)
#define OK_BIND_64(i) OK_BIND_32(i), OK_BIND_32(i + 32)
#define OK_BIND_96(i) OK_BIND_64(i), OK_BIND_32(i + 64)
#define OK_BIND_128(i) OK_BIND_64(i), OK_BIND_64(i + 64)
#define OK_WGMMA_OF(types, width, count, a_at, b_at, add_at, turn_a_at, turn_b_at)              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add_at ", 0;"                            \
               " wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." types " {" OK_FIRST_##count \
               "}, %" #a_at ", %" #b_at ", add, 1, 1, %" #turn_a_at ", %" #turn_b_at "; }"       \
               : OK_BIND_##count(0)                                                             \
               : "l"(a_at_step), "l"(b_at_step), "r"(u32(add || step)), "n"(!kAAlongInner), "n"(!kBAlongInner))
#define OK_WGMMA(width, ...)                                                          \
  if constexpr (kWidth == width && kSame<T, f16>) OK_WGMMA_OF("f16.f16", width, __VA_ARGS__); \
  if constexpr (kWidth == width && kSame<T, bf16>) OK_WGMMA_OF("bf16.bf16", width, __VA_ARGS__)

// clang-format on

// A warpgroup's 64 x kWidth sums.
template <class T, int kWidth>
struct Accumulator {
  float values[kWidth / 2];

  // Where this thread's value e lies.
  static OK_INLINE int row(int e) {
    return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + e / 2 % 2 * 8;
  }
  static OK_INLINE int column(int e) { return e / 4 * 8 + threadIdx.x % 4 * 2 + e % 2; }

  // Starts sums = a b, or sums += a b with `add`. b is the first of kWidth / 64 Squares in a row.
  template <bool kAAlongInner, bool kBAlongInner>
  OK_INLINE void multiply(const Square<T>& a, const Square<T>& b, bool add) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      u64 a_at_step = a.template descriptor<kAAlongInner>(step),
          b_at_step = b.template descriptor<kBAlongInner>(step);
      OK_WGMMA(64, 32, 32, 33, 34, 35, 36);
      OK_WGMMA(128, 64, 64, 65, 66, 67, 68);
      OK_WGMMA(192, 96, 96, 97, 98, 99, 100);
      OK_WGMMA(256, 128, 128, 129, 130, 131, 132);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Call this after waiting for the products: it keeps the compiler from reading the sums earlier.
  OK_INLINE void settle() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

}  // namespace ok
