// A site is one memory instruction of a kernel. They are numbered anew in each launch.
#pragma once
#include "state.h"

namespace oksim {

enum class Access : u8 {
  kPlain,
  kVolatile,
  kScoped,  // a load or store that is relaxed, acquiring or releasing
  kAtomic,
  kCompareAndSwap
};

struct Site {
  uintptr_t address;  // in the code
  Region* region;     // what it touched last, and most likely touches next
  bool writes;
  Access access;
};

struct Sites {
  static constexpr u32 kSlots = 1 << 14;  // what fits in a Record
  Site slots[kSlots] = {};
  std::vector<u32> used;
  Region nowhere;

  static u32 first_slot(uintptr_t address, bool writes) { return (2 * address + writes) % kSlots; }
  bool is_at(u32 slot, uintptr_t address, bool writes) const {
    return slots[slot].address == address && slots[slot].writes == writes;
  }

  u32 number(uintptr_t address, bool writes, Access access) {
    for (u32 slot = first_slot(address, writes);; slot = (slot + 1) % kSlots) {
      if (is_at(slot, address, writes)) return slot;
      if (slots[slot].address && used.size() < kSlots - 1) continue;
      // In a full table a newcomer takes a slot over, and an older record may name the wrong line.
      if (!slots[slot].address) used.push_back(slot);
      slots[slot] = {address, &nowhere, writes, access};
      return slot;
    }
  }

  void forget_regions() {
    for (u32 slot : used) slots[slot].region = &nowhere;
  }
  void clear() {
    for (u32 slot : used) slots[slot] = {};
    used.clear();
  }
};

inline Sites sites;

// Such as "4 bytes at 0x7f00 (offset 16 of the 400-byte allocation)".
inline std::string place(uintptr_t address, size_t size, const Region& region) {
  return format("%zu byte%s at 0x%zx (offset %zd of the %zu-byte %s)", size, size == 1 ? "" : "s",
                address, address - region.start, region.size, region.name.c_str());
}

}  // namespace oksim
