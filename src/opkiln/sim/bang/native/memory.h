// GDRAM allocations and on-chip variables.
//
// Every core sees an on-chip variable at the same address. Its contents there are those of the
// running core; what the others have written is parked until they run again.
#pragma once
#include "opkiln_sim/abi.h"
#include "ranges.h"

namespace oksim {

constexpr const char* kSpaceNames[] = {"GDRAM", "LDRAM", "SRAM", "NRAM", "WRAM"};
constexpr int kPoison = 0xff;  // NaN in every floating type

// What one core, or for SRAM one cluster, holds of a variable.
struct Contents {
  Ranges written;
  uintptr_t low = -1, high = 0;  // outside these there is only poison
  uintptr_t first_bad_read = 0;  // the code that made its unwritten bytes out of others
  std::vector<char> parked;
};

struct Region : Contents {
  uintptr_t start = 0;
  size_t size = 0;
  Space space = kGdram;
  std::string name;
  bool freed = false;
  // The rest is for on-chip variables.
  size_t declared_size = 0;
  uintptr_t declared_at = 0;
  int banks = 0;  // of WRAM; see banks.h
  std::vector<char> initial;
  int owner = -1;
  std::map<int, Contents> others;

  char* at(uintptr_t address) const { return reinterpret_cast<char*>(address); }
  bool holds(uintptr_t begin, uintptr_t end) const {
    return !freed && begin >= start && begin <= end && end <= start + size;
  }
  void dirty(uintptr_t begin, uintptr_t end) {
    low = std::min(low, begin), high = std::max(high, end);
  }

  void put(const void* bytes) {
    memcpy(at(start), bytes, size);
    dirty(start, start + size);
    written.add(start, start + size);
  }

  void hand_to(int next) {
    if (next == owner) return;
    if (owner >= 0 && low < high) parked.assign(at(low), at(high));
    Contents leaving = take();
    if (owner >= 0) others[owner] = std::move(leaving);
    owner = next;
    if (auto found = others.find(next); found != others.end()) {
      static_cast<Contents&>(*this) = std::move(found->second);
      if (low < high) memcpy(at(low), parked.data(), high - low);
    } else if (!initial.empty()) {
      put(initial.data());
    }
  }

  void forget() { take(), others.clear(), owner = -1; }

 private:
  Contents take() {
    if (low < high) memset(at(low), kPoison, high - low);
    return std::exchange(static_cast<Contents&>(*this), {});
  }
};

// Both kinds of region lie far apart, and no address is used twice, so a stray access lands in a
// gap and not in a neighbour.
struct Memory {
  static constexpr size_t kArena = size_t(1) << 40, kGap = 1 << 20, kCapacity = size_t(48) << 30;
  static constexpr size_t kSlot = 32 << 20, kLargestVariable = kSlot / 2, kSlots = 1 << 14;
  const uintptr_t gdram = uintptr_t(must_have(reserve(kArena + kSlot * kSlots))),
                  chip = gdram + kArena;
  std::map<uintptr_t, Region> allocations;
  std::vector<std::unique_ptr<Region>> variables;
  size_t used = 0, allocated = 0;

  bool is_on_chip(uintptr_t address) const { return address - chip < variables.size() * kSlot; }
  bool is_device(uintptr_t address) const { return address - gdram < kArena + kSlot * kSlots; }

  // The region that holds the address, or else one that is near, or null.
  Region* near(uintptr_t address) {
    if (is_on_chip(address)) return variables[(address - chip) / kSlot].get();
    auto after = allocations.upper_bound(address);
    Region* before = after == allocations.begin() ? nullptr : &std::prev(after)->second;
    size_t past = before ? std::max(address - before->start, before->size) - before->size : -1;
    size_t ahead = after == allocations.end() ? -1 : after->first - address;
    return std::min(past, ahead) > kGap ? nullptr : past <= ahead ? before : &after->second;
  }

  Region& add(uintptr_t start, size_t size, std::string name) {
    Region& region = allocations[start] = {};
    region.start = start, region.size = size, region.name = std::move(name);
    return region;
  }

  Region* allocate(size_t size) {
    if (size > kCapacity - allocated || used + size + 3 * kGap > kArena) return nullptr;
    uintptr_t start = gdram + used + kGap;
    used += (size / kGap + 2) * kGap, allocated += size;
    prefer_huge_pages(reinterpret_cast<void*>(start), size);
    return &add(start, size, "allocation");
  }

  // `extent` is how far its addresses reach, which for WRAM is further than its size.
  Region& add_variable(Space space, const char* name, size_t size, size_t extent) {
    if (variables.size() == kSlots) must_have(nullptr);
    Region& region = *variables.emplace_back(new Region);
    region.start = chip + (variables.size() - 1) * kSlot + kSlot / 4;
    region.space = space, region.name = name;
    region.declared_size = size, region.size = std::min(extent, kLargestVariable);
    memset(region.at(region.start), kPoison, region.size);
    return region;
  }
};

inline Memory memory;

// Such as "4 bytes at offset 16 of the 400-byte NRAM array tile".
inline std::string place(uintptr_t begin, uintptr_t end, const Region& region) {
  std::string what = region.space == kGdram
                         ? region.name
                         : kSpaceNames[region.space] + (" variable " + region.name);
  return format("%zu byte%s at offset %zd of the %zu-byte %s", end - begin,
                end - begin == 1 ? "" : "s", begin - region.start,
                region.space == kWram ? region.declared_size : region.size, what.c_str());
}

}  // namespace oksim
