// One access by the lanes of a warp, and what it asks of the memory system.
#pragma once
#include "state.h"

namespace oksim {

struct WarpRequest {
  u32 lanes = 0;
  size_t size = 0;
  uintptr_t addresses[32];

  // A struct moves in the widest pieces, up to 16 bytes, that its size and addresses allow.
  size_t width() const {
    size_t bits = size | 16;
    for_each_lane(lanes, [&](u32 lane) { bits |= addresses[lane]; });
    return bits & -bits;
  }

  struct Sector {
    u64 number;
    u32 bytes;  // a bit for each that is touched
  };

  // Lists the sectors of the piece at `offset`, in order, and returns how many there are.
  u32 sectors(size_t offset, size_t width, Sector (&found)[32]) const {
    uintptr_t sorted[32];
    u32 count = 0;
    for (u32 i = 0, end = sorted_addresses(lanes, sorted); i < end; ++i) {
      const uintptr_t at = sorted[i] + offset;
      if (!count || found[count - 1].number != at / 32) found[count++] = {at / 32, 0};
      found[count - 1].bytes |= ((1u << width) - 1) << at % 32;
    }
    return count;
  }

  // Whether each lane has its own place in one run of memory, though some lanes may be idle.
  bool is_in_lane_order(size_t width) const {
    const u32 first = __builtin_ctz(lanes);
    bool is_so = true;
    for_each_lane(lanes, [&](u32 lane) {
      is_so &= addresses[lane] - addresses[first] == (lane - first) * width;
    });
    return is_so;
  }

  // The 32 banks serve 128 bytes a pass, so wide accesses go by half or quarter warps. Within a
  // pass, each further word that one bank has to serve costs a pass more.
  u32 conflicts(size_t offset, size_t width) const {
    const size_t unit = std::max<size_t>(width, 4), lanes_per_pass = 128 / unit;
    u32 extra = 0;
    for (size_t first = 0; first < 32; first += lanes_per_pass) {
      uintptr_t sorted[32], last = -1;
      u32 depths[32] = {}, deepest = 1;
      const u32 count = sorted_addresses(lanes & ((1ull << lanes_per_pass) - 1) << first, sorted);
      for (u32 i = 0; i < count; ++i)
        if (uintptr_t piece = (sorted[i] + offset) / unit; std::exchange(last, piece) != piece)
          deepest = std::max(deepest, ++depths[piece % lanes_per_pass]);
      extra += deepest - 1;
    }
    return extra;
  }

  // The most lanes that have one address.
  u32 most_alike() const {
    uintptr_t sorted[32];
    u32 most = 1;
    for (u32 i = 1, run = 1, count = sorted_addresses(lanes, sorted); i < count; ++i)
      most = std::max(most, run = sorted[i] == sorted[i - 1] ? run + 1 : 1);
    return most;
  }

 private:
  u32 sorted_addresses(u32 chosen, uintptr_t (&sorted)[32]) const {
    u32 count = 0;
    for_each_lane(chosen, [&](u32 lane) { sorted[count++] = addresses[lane]; });
    if (!std::is_sorted(sorted, sorted + count)) std::sort(sorted, sorted + count);
    return count;
  }
};

}  // namespace oksim
