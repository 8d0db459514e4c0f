// What a warp computes together: shuffles, votes, reductions and wmma's products.
#pragma once
#include "counters.h"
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

inline void nothing_to_combine(Warp&, u32) {}

void sync_warp(unsigned mask) { join_warp(mask, nothing_to_combine, nullptr, OKSIM_CALLER); }

inline void shuffle_lanes(Warp& warp, u32 lanes) {
  for_each_lane(lanes, [&](u32 lane) {
    u32 source = operand_of(warp, lane).argument;
    if (lanes >> source & 1) {
      operand_of(warp, lane).result = operand_of(warp, source).value;
    } else if (checking && warp.lanes[lane]->mask >> source & 1) {
      tell_of_absent_lane(*warp.lanes[lane], source);
    }
  });
}

u64 shuffle(unsigned mask, u64 value, unsigned source_lane) {
  return exchange(mask, value, source_lane, OKSIM_CALLER, shuffle_lanes);
}

inline void match_lanes(Warp& warp, u32 lanes) {
  for_each_lane(lanes, [&](u32 lane) {
    Exchange& mine = operand_of(warp, lane);
    for_each_lane(lanes, [&](u32 other) {
      mine.result |= u64(operand_of(warp, other).value == mine.value) << other;
    });
  });
}

unsigned match(unsigned mask, u64 value) {
  return exchange(mask, value, 0, OKSIM_CALLER, match_lanes);
}

inline long long fold(long long a, long long b, Reduction how) {
  switch (how) {
    case Reduction::kAdd:
      return a + b;
    case Reduction::kMin:
      return std::min(a, b);
    case Reduction::kMax:
      return std::max(a, b);
    case Reduction::kAnd:
      return a & b;
    case Reduction::kOr:
      return a | b;
    default:
      return a ^ b;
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
inline u32 lanes_at(uintptr_t site) {
  require_kernel(site);
  Thread& self = *running;
  Warp& warp = my_warp();
  self.site = site;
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

unsigned active_lanes() { return lanes_at(OKSIM_CALLER); }

inline void require_whole_warp(Warp& warp, u32 lanes) {
  if (lanes != kWholeWarp)
    fail({"barrier", kError, warp.lanes[__builtin_ctz(lanes)]->site},
         format("is in a warp of which only lanes 0x%08x take part in a matrix operation", lanes),
         "all 32 lanes must make the call", cudaErrorIllegalInstruction);
}

// Runs `kCombine` once, when all 32 lanes have left their operands.
template <class Operand, void (*kCombine)(Operand* (&)[32])>
void with_whole_warp(Operand& mine, uintptr_t site) {
  auto combine = [](Warp& warp, u32 lanes) {
    require_whole_warp(warp, lanes);
    Operand* all[32];
    for (u32 lane = 0; lane < 32; ++lane) all[lane] = &operand_of<Operand>(warp, lane);
    kCombine(all);
  };
  join_warp(kWholeWarp, combine, &mine, site);
}

struct Slices {
  int m, n, k;
  const double *a, *b;
  double* c;

  static void multiply(Slices* (&all)[32]) {
    const auto [m, n, k, own_a, own_b, own_c] = *all[0];
    double a[32 * 16], b[16 * 32];
    for (int lane = 0; lane < 32; ++lane) {
      std::copy_n(all[lane]->a, m * k / 32, a + lane * m * k / 32);
      std::copy_n(all[lane]->b, k * n / 32, b + lane * k * n / 32);
    }
    for (int lane = 0, each = m * n / 32; lane < 32; ++lane) {
      const int row = lane * each / n, first = lane * each % n;
      double sums[8];
      std::copy_n(all[lane]->c, each, sums);
      for (int j = 0; j < k; ++j)
        for (int i = 0; i < each; ++i) sums[i] += a[row * k + j] * b[j * n + first + i];
      std::copy_n(sums, each, all[lane]->c);
    }
  }
};

void multiply(int m, int n, int k, const double* a, const double* b, double* c) {
  // A wider type has a shorter k, so every tile costs as much as one of 16-bit numbers.
  if (counting) counters.add_product(OKSIM_CALLER, m * n * 16, 16);
  Slices mine{m, n, k, a, b, c};
  with_whole_warp<Slices, Slices::multiply>(mine, OKSIM_CALLER);
}

}  // namespace oksim
