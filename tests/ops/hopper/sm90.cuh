// A model of the library's header of this name, for the simulator, without clusters.
//
// Whatever runs in the background on a GPU happens here at the worst time for a kernel that forgets
// to wait: a fetch spoils its target at once and lands when waited for, and stores and products
// read their operands only when waited for.
#pragma once
#include "numeric.h"

namespace ok {
namespace model {

constexpr u32 kSharedBytes = 227 * 1024;

inline void require(bool holds) {
  if (!holds) oksim::trap();
}

struct Job {
  void (*run)(const Job&);
  void* to;
  const void* from;
  u64 a, b;
  int numbers[3];
  u32 left[32][4];  // a warp's operand from registers
  bool ends_batch;
};

template <int kMost>
struct Jobs {
  Job at[kMost];
  u32 first, end, batches;

  Job& add(void (*run)(const Job&), void* to, const void* from = nullptr) {
    require(end - first < kMost);
    Job& job = at[end++ % kMost];
    job.run = run, job.to = to, job.from = from, job.ends_batch = false;
    return job;
  }
  void commit() { at[(end - 1) % kMost].ends_batch = true, ++batches; }
  void finish(u32 pending) {
    for (; batches > pending; batches -= at[first++ % kMost].ends_batch)
      at[first % kMost].run(at[first % kMost]);
  }
};

struct Block {
  alignas(1024) unsigned char shared[kSharedBytes];
  Jobs<48> products[1024];
  Jobs<4> stores[1024];
  Jobs<32> fetches[32];  // for each Mbarrier
  u32 barriers, arrived[16], openings[16], progress;
};

extern "C" void* mmap(void*, size_t, int, int, int, long);
extern "C" int munmap(void*, size_t);

// Zeroed pages, which the next launch gives back.
inline Block* blocks[64];
inline Block& block() { return *blocks[blockIdx.x]; }

inline unsigned char* shared_memory() {
  require(gridDim.x <= 64);
  if (threadIdx.x == 0) {
    if (blocks[blockIdx.x]) munmap(blocks[blockIdx.x], sizeof(Block));
    blocks[blockIdx.x] = static_cast<Block*>(mmap(nullptr, sizeof(Block), 3, 0x22, -1, 0));
    __builtin_memset(block().shared, 0xff, kSharedBytes);
  }
  __syncthreads();
  return block().shared;
}

// Warpgroups run at different speeds, in another order in each block.
template <class Done>
void wait_until(Done done) {
  for (u32 lag = (threadIdx.x / 128 + blockIdx.x) % 3 * 8; lag--;) oksim::sleep();
  for (u32 idle = 0, seen = block().progress; !done(); oksim::sleep()) {
    idle = seen == block().progress ? idle + 1 : 0, seen = block().progress;
    require(idle < 2000);  // a deadlock
  }
  ++block().progress;
}

inline u16& swizzled(u32 address) {
  require(address < kSharedBytes);
  return *reinterpret_cast<u16*>(block().shared + (address ^ (address >> 3 & 0x70)));
}

template <class T, bool kKMajor>
float operand(u64 descriptor, int line, int k) {
  require(descriptor >> 62 == 1);
  u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  u32 stride = (descriptor >> 32 & 0x3fff) * 16;
  u32 offset = kKMajor ? line / 8 * stride + line % 8 * 128 + k * 2
                       : line / 64 * leading + k / 8 * stride + k % 8 * 128 + line % 64 * 2;
  return widen(T{swizzled(start + offset)});
}

template <class T, int kWidth, bool kBKMajor, class Left>
void multiply(const Job& job, Left left) {
  float *sums = static_cast<float*>(job.to), a[2][16];
  for (int i = 0; i < 32; ++i) a[i / 16][i % 16] = left(threadIdx.x % 32 / 4 + i / 16 * 8, i % 16);
  for (int e = 0; e < kWidth / 2; ++e) {
    int column = e / 4 * 8 + threadIdx.x % 4 * 2 + e % 2;
    double sum = job.numbers[0] ? sums[e] : 0;
    for (int k = 0; k < 16; ++k)
      sum += double(a[e / 2 % 2][k]) * operand<T, kBKMajor>(job.b, column, k);
    sums[e] = sum;
  }
}

}  // namespace model

inline u32 shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - model::block().shared;
}

struct Mbarrier {
  int bytes : 24;
  u32 number : 7, phase : 1;
  u16 arrivals, missing;

  void init(u32 count) {
    bytes = phase = 0, arrivals = missing = count, number = model::block().barriers++;
  }
  void arrive_and_expect(u32 more) {
    bytes += more;
    arrive();
  }

  void arrive_in_block(u32) { model::require(false); }
  void arrive() {
    model::require(missing--);
    land(0);
  }
  void land(u32 count) {
    bytes -= count;
    if (!bytes && !missing) phase ^= 1, missing = arrivals;
  }
  void wait(u32 parity) {
    model::wait_until([&] {
      if (phase == parity) model::block().fetches[number].finish(0);
      return phase != parity;
    });
  }

  model::Job& fetch(void (*run)(const model::Job&), void* to, const void* from, u32 count) {
    __builtin_memset(to, 0xff, count);
    model::Job& job = model::block().fetches[number].add(run, to, from);
    model::block().fetches[number].commit();
    job.a = u64(this), job.b = count;
    return job;
  }
};

inline void fence_mbarrier_init() {}
inline void fence_async_proxy() {}
template <int N> void decrease_registers() {}
template <int N> void increase_registers() {}
inline void cluster_arrive() { model::require(false); }
inline void cluster_wait() { model::require(false); }
template <class T> void fence_operand(T&) {}

template <int kThreads>
void named_barrier_arrive(int barrier) {
  model::Block& block = model::block();
  if (++block.arrived[barrier] == kThreads) block.arrived[barrier] = 0, ++block.openings[barrier];
}
template <int kThreads>
void named_barrier_sync(int barrier) {
  u32 before = model::block().openings[barrier];
  named_barrier_arrive<kThreads>(barrier);
  model::wait_until([&] { return model::block().openings[barrier] != before; });
}

inline void stmatrix(void* row, const u32 (&words)[4]) {
  u32* rows[32];
  oksim::gather(&row, sizeof row, rows);
  for (int i = 0; i < 4; ++i) rows[8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4] = words[i];
}

// As conftest.py packs it.
struct alignas(64) TensorMap {
  i64 address, sizes[3], byte_strides[2], rows;

  // Calls f(the element in shared memory, that of the tensor or null).
  template <class F>
  void each(const model::Job& job, F f) const {
    model::require(shared_address(job.to) % 1024 == 0);
    for (int e = 0; e < rows * 64; ++e) {
      u64 x = job.numbers[0] + e % 64, y = job.numbers[1] + e / 64, z = job.numbers[2];
      bool inside = x < sizes[0] && y < sizes[1] && z < sizes[2];
      i64 at = address + 2 * x + y * byte_strides[0] + z * byte_strides[1];
      f(model::swizzled(shared_address(job.to) + 2 * e), reinterpret_cast<u16*>(inside ? at : 0));
    }
  }

  void prefetch() const {}

  template <int kCluster = 1>
  void load(void* to, Mbarrier& full, int x, int y, int z) const {
    auto run = [](const model::Job& job) {
      of(job).each(job, [](u16& own, u16* far) { own = far ? *far : 0; });
      reinterpret_cast<Mbarrier*>(job.a)->land(job.b);
    };
    aim(full.fetch(run, to, this, rows * 128), x, y, z);
  }

  void store(const void* from, int x, int y, int z) const {
    model::require(sizes[0] % 8 == 0);  // or a GPU writes past the end of a row
    auto run = [](const model::Job& job) {
      of(job).each(job, [](u16& own, u16* far) { far ? * far = own : 0; });
    };
    auto& stores = model::block().stores[threadIdx.x];
    aim(stores.add(run, const_cast<void*>(from)), x, y, z);
    stores.commit();
  }

  // A job keeps a copy, since the thread that holds this one may leave first.
  void aim(model::Job& job, int x, int y, int z) const {
    __builtin_memcpy(job.left, this, sizeof *this);
    job.numbers[0] = x, job.numbers[1] = y, job.numbers[2] = z;
  }
  static TensorMap of(const model::Job& job) {
    TensorMap map;
    __builtin_memcpy(&map, job.left, sizeof map);
    return map;
  }

  i64 unused[9];
};

inline void bulk_load(void* to, Mbarrier& full, const void* from, u32 bytes) {
  model::require((u64(to) | u64(from) | bytes) % 16 == 0);
  auto run = [](const model::Job& job) {
    __builtin_memcpy(job.to, job.from, job.b);
    reinterpret_cast<Mbarrier*>(job.a)->land(job.b);
  };
  full.fetch(run, to, from, bytes);
}

inline void bulk_add(float* to, const void* from, u32 bytes) {
  model::require((u64(to) | u64(from) | bytes) % 16 == 0);
  auto run = [](const model::Job& job) {
    for (u32 i = 0; i < job.b / 4; ++i)
      static_cast<float*>(job.to)[i] += static_cast<const float*>(job.from)[i];
  };
  auto& stores = model::block().stores[threadIdx.x];
  stores.add(run, to, from).b = bytes;
  stores.commit();
}

inline void atomic_add_four(void* to, const float (&four)[4]) {
  model::require(u64(to) % 16 == 0);
  for (int i = 0; i < 4; ++i) static_cast<float*>(to)[i] += four[i];
}

template <int kPending> void tma_store_wait() {
  model::block().stores[threadIdx.x].finish(kPending);
}

inline void wgmma_fence() { __syncwarp(); }
inline void wgmma_commit() { model::block().products[threadIdx.x].commit(); }
template <int kPending> void wgmma_wait() {
  model::wait_until([] { return true; });
  model::block().products[threadIdx.x].finish(kPending);
  __syncwarp();
}

template <class T, int kWidth, bool kAKMajor, bool kBKMajor>
void wgmma_ss(float* sums, u64 a, u64 b, bool add) {
  auto run = [](const model::Job& job) {
    model::multiply<T, kWidth, kBKMajor>(job, [&](int row, int k) {
      return model::operand<T, kAKMajor>(job.a, threadIdx.x % 128 / 32 * 16 + row, k);
    });
  };
  model::Job& job = model::block().products[threadIdx.x].add(run, sums);
  job.a = a, job.b = b, job.numbers[0] = add;
}

template <class T, int kWidth, bool kBKMajor>
void wgmma_rs(float* sums, const u32 (&a)[4], u64 b, bool add) {
  auto run = [](const model::Job& job) {
    model::multiply<T, kWidth, kBKMajor>(job, [&](int row, int k) {
      u32 word = job.left[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2];
      return widen(T{u16(word >> k % 2 * 16)});
    });
  };
  model::Job& job = model::block().products[threadIdx.x].add(run, sums);
  oksim::gather(a, sizeof a, job.left);
  job.b = b, job.numbers[0] = add;
}

}  // namespace ok
