// What a warp computes together: shuffles, votes, reductions and matrix products.
#pragma once
#include "threads.h"

namespace oksim {

struct Exchange {
  u64 value, result;
  u32 argument;
};

template <class Operand = Exchange>
Operand& operand_of(Warp& warp, u32 lane) {
  return *static_cast<Operand*>(warp.lanes[lane]->operand);
}

inline u64 exchange(u32 mask, u64 value, u32 argument, uintptr_t site, Combine combine) {
  Exchange mine{value, 0, argument};
  join_warp(mask, combine, &mine, site);
  return mine.result;
}

OKSIM_COLD inline void tell_of_absent_lane(const Thread& reader, u32 source) {
  Finding finding{"uninitialized", kWarning, reader.site};
  if (!report.is_new(finding)) return;
  report.add(
      finding,
      launch.call.name + (": " + thread_name(reader.id, block->id)) +
          format(" shuffles from lane %u, which has returned or does not exist", source),
      "the result is undefined; keep every lane alive and give the spare ones a neutral value");
}

void sync_warp(unsigned mask) {
  join_warp(mask, [](Warp&, u32) {}, nullptr, OKSIM_CALLER);
}

u64 shuffle(unsigned mask, u64 value, unsigned source_lane) {
  return exchange(mask, value, source_lane, OKSIM_CALLER, [](Warp& warp, u32 lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      u32 source = operand_of(warp, lane).argument;
      if (lanes >> source & 1) {
        operand_of(warp, lane).result = operand_of(warp, source).value;
      } else if (options.check && warp.lanes[lane]->mask >> source & 1) {
        tell_of_absent_lane(*warp.lanes[lane], source);
      }
    });
  });
}

unsigned match(unsigned mask, u64 value) {
  return exchange(mask, value, 0, OKSIM_CALLER, [](Warp& warp, u32 lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      Exchange& mine = operand_of(warp, lane);
      for_each_lane(lanes, [&](u32 other) {
        mine.result |= u64(operand_of(warp, other).value == mine.value) << other;
      });
    });
  });
}

inline long long fold(long long a, long long b, Reduction how) {
  switch (how) {
    case Reduction::kAdd: return a + b;
    case Reduction::kMin: return std::min(a, b);
    case Reduction::kMax: return std::max(a, b);
    case Reduction::kAnd: return a & b;
    case Reduction::kOr: return a | b;
    default: return a ^ b;
  }
}

inline void fold_lanes(Warp& warp, u32 lanes) {
  const Exchange& first = operand_of(warp, __builtin_ctz(lanes));
  long long total = first.value;
  for_each_lane(lanes & (lanes - 1), [&](u32 lane) {
    total = fold(total, operand_of(warp, lane).value, Reduction(first.argument));
  });
  for_each_lane(lanes, [&](u32 lane) { operand_of(warp, lane).result = total; });
}

long long reduce(unsigned mask, long long value, Reduction how) {
  return exchange(mask, value, u32(how), OKSIM_CALLER, fold_lanes);
}

unsigned ballot(unsigned mask, bool vote) {
  require_kernel(OKSIM_CALLER);
  return exchange(mask, u64(vote) << running->lane(), u32(Reduction::kOr), OKSIM_CALLER,
                  fold_lanes);
}

// The lanes that reach the same call within one turn.
unsigned active_lanes() {
  require_kernel(OKSIM_CALLER);
  Thread& self = *running;
  Warp& warp = my_warp();
  self.site = OKSIM_CALLER;
  warp.lanes[self.lane()] = &self;
  warp.asking |= 1u << self.lane();
  give_way();
  if (warp.asking >> self.lane() & 1) {
    u32 together = 0;
    for_each_lane(warp.asking,
                  [&](u32 lane) { together |= u32(warp.lanes[lane]->site == self.site) << lane; });
    for_each_lane(together, [&](u32 lane) { warp.lanes[lane]->mask = together; });
    warp.asking &= ~together;
  }
  return self.mask;
}

inline void require_whole_warp(Warp& warp, u32 lanes) {
  if (lanes != kWholeWarp)
    fail({"barrier", kError, warp.lanes[__builtin_ctz(lanes)]->site},
         format("is in a warp of which only lanes 0x%08x take part in a matrix operation", lanes),
         "all 32 lanes must make the call", cudaErrorIllegalInstruction);
}

void gather(const void* mine, size_t bytes, void* all) {
  struct Gather {
    const void* mine;
    size_t bytes;
    char* all;
  } operand{mine, bytes, static_cast<char*>(all)};
  join_warp(
      kWholeWarp,
      [](Warp& warp, u32 lanes) {
        require_whole_warp(warp, lanes);
        Gather& first = operand_of<Gather>(warp, 0);
        for (u32 lane = 0; lane < 32; ++lane)
          memcpy(first.all + lane * first.bytes, operand_of<Gather>(warp, lane).mine, first.bytes);
        for (u32 lane = 1; lane < 32; ++lane)
          memcpy(operand_of<Gather>(warp, lane).all, first.all, 32 * first.bytes);
      },
      &operand, OKSIM_CALLER);
}

struct Product {
  Layout layout;
  int m, n, k;
  const double *a, *b;
  double* c;

  // Where element i of a lane lies in the row-major matrix. mma.sync deals rows out to groups of
  // four lanes, and columns to the lanes of a group: in pairs if they are 16 bits wide.
  int in_a(int lane, int i) const {
    if (layout == Layout::kSlices) return lane * (m * k / 32) + i;
    if (layout == Layout::kMma32) return (lane / 4 + i % 2 * 8) * k + lane % 4 + i / 2 * 4;
    return (lane / 4 + i / 2 % 2 * 8) * k + lane % 4 * 2 + i % 2 + i / 4 * 8;
  }
  int in_b(int lane, int i) const {
    if (layout == Layout::kSlices) return lane * (k * n / 32) + i;
    if (layout == Layout::kMma32) return (lane % 4 + i * 4) * n + lane / 4;
    return (lane % 4 * 2 + i % 2 + i / 2 * 8) * n + lane / 4;
  }
  int in_c(int lane, int i) const {
    if (layout == Layout::kSlices) return lane * (m * n / 32) + i;
    return (lane / 4 + i / 2 * 8) * n + lane % 4 * 2 + i % 2;
  }
};

void multiply(Layout layout, int m, int n, int k, const double* a, const double* b, double* c) {
  Product operand{layout, m, n, k, a, b, c};
  join_warp(
      kWholeWarp,
      [](Warp& warp, u32 lanes) {
        require_whole_warp(warp, lanes);
        double a[32 * 16], b[16 * 32];
        for (int lane = 0; lane < 32; ++lane) {
          const Product& p = operand_of<Product>(warp, lane);
          for (int i = 0; i < p.m * p.k / 32; ++i) a[p.in_a(lane, i)] = p.a[i];
          for (int i = 0; i < p.k * p.n / 32; ++i) b[p.in_b(lane, i)] = p.b[i];
        }
        for (int lane = 0; lane < 32; ++lane) {
          const Product& p = operand_of<Product>(warp, lane);
          for (int i = 0; i < p.m * p.n / 32; ++i) {
            int row = p.in_c(lane, i) / p.n, column = p.in_c(lane, i) % p.n;
            double sum = p.c[i];
            for (int j = 0; j < p.k; ++j) sum += a[row * p.k + j] * b[j * p.n + column];
            p.c[i] = sum;
          }
        }
      },
      &operand, OKSIM_CALLER);
}

}  // namespace oksim
