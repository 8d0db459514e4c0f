// Every piece of memory that a kernel may touch, and what the checker remembers about it.
#pragma once
#include <mutex>
#include <set>

#include "module.h"

namespace oksim {

// One past access to a 4-byte word. races.h says what a stamp is.
struct Record {
  u64 bytes : 4, writes : 1, synchronizes : 1, by_mbarrier : 1;
  u64 thread : 10, site : 14, stamp : 33;  // With `by_mbarrier`, `thread` numbers an mbarrier.
};
struct Cell {
  Record records[3];
};

// 6.25 bytes for each byte of the program's.
struct Shadow {
  Zeros<Cell> cells;
  // For each word, a bit for each byte that holds a value, and above those, one for each byte that
  // a cp.async has yet to write.
  Zeros<u8> written;
};

enum class Space {
  kGlobal,
  kShared,
  kManaged,
  kPinned,
  kRegistered,
  kVariable,
  kUnchecked,
  kFreed
};

// The bytes of word `word` that lie in [begin, end), as four bits.
inline u32 bytes_in_word(size_t word, size_t begin, size_t end) {
  u32 bits = word == begin / 4 ? 15u << begin % 4 & 15 : 15;
  return word == end / 4 ? bits & ((1u << end % 4) - 1) : bits;
}

struct Region {
  uintptr_t start = 0;
  size_t size = 0;
  Space space = Space::kUnchecked;
  std::string name;
  Cell* cells = nullptr;
  u8* written = nullptr;   // null where every byte counts as initialised
  bool is_remote = false;  // It is the shared memory of another block of the cluster.
  Shadow shadow;           // owns the two above, except in shared memory, where each block does

  u64 last_stamp = 0;          // of the last launch that touched it
  bool has_transfers = false;  // A copy in another stream may overlap the running launch here.
  std::string allocated_at;    // the call stack, if it would be a leak

  bool is_pinned() const { return space == Space::kPinned || space == Space::kRegistered; }
  bool is_host_visible() const { return is_pinned() || space == Space::kManaged; }
  // Registered memory may share its pages with anything.
  bool is_watchable() const { return space == Space::kPinned || space == Space::kManaged; }
  size_t words() const { return size / 4 + 1; }
  bool holds(uintptr_t address, size_t bytes) const {
    return address - start < size && bytes <= size - (address - start);
  }

  void start_uninitialized() {
    shadow.written = Zeros<u8>(words());
    written = shadow.written.get();
  }
  bool is_written(uintptr_t address) const {
    return !written || written[(address - start) / 4] >> (address - start) % 4 & 1;
  }
  void set_written(uintptr_t address, size_t bytes, bool state = true) {
    if (!written || !bytes) return;
    size_t begin = address - start, end = begin + bytes, first = begin / 4, last = (end - 1) / 4;
    if (last > first) memset(written + first + 1, state ? 15 : 0, last - first - 1);
    for (size_t word : {first, last}) {
      u32 bits = bytes_in_word(word, begin, end);
      written[word] = state ? written[word] | bits : written[word] & ~bits;
    }
  }
  // The first address of the range that holds no value, or its end.
  uintptr_t first_unwritten(uintptr_t address, size_t bytes) const {
    uintptr_t end = address + bytes;
    if (!written) return end;
    while (address < end && is_written(address)) {
      const u8 *word = written + (address - start) / 4, *last = written + (end - 1 - start) / 4;
      const u8* partial = std::find_if(word, last, [](u8 bits) { return bits != 15; });
      address = partial > word ? start + 4 * (partial - written) : address + 1;
    }
    return address;
  }
};

struct Memory {
  // Allocations lie this far apart, and no address is used twice, so that a stray access lands in
  // a gap or in freed memory, and not in another allocation.
  static constexpr size_t kGap = 64 << 10;
  std::map<uintptr_t, Region> regions;
  std::set<Region*> watched;  // See overlap.h.
  std::mutex mutex;           // for the time of a launch, when several workers may allocate
  // The lower half of the arena is device memory; the host may touch the upper half too.
  uintptr_t arena = 0;
  size_t half_arena = 0, used[2] = {}, allocated = 0, capacity = size_t(8) << 30;

  bool is_device(uintptr_t address) const { return address - arena < half_arena; }

  Region& add(uintptr_t start, size_t size, Space space, std::string name) {
    Region& region = regions[start] = {};
    region.start = start, region.size = size, region.space = space, region.name = std::move(name);
    return region;
  }

  Region* find(uintptr_t address) {
    auto after = regions.upper_bound(address);
    if (after == regions.begin()) return nullptr;
    Region& region = std::prev(after)->second;
    return region.holds(address, 1) ? &region : nullptr;
  }

  Region* allocate(size_t size, Space space) {
    for (size_t half = size_t(1) << 41; !arena && half > kGap; half /= 2)
      if ((arena = uintptr_t(reserve(2 * half)))) half_arena = half;
    bool upper = space != Space::kGlobal;
    if (size > capacity - allocated || used[upper] + size + 3 * kGap > half_arena) return nullptr;
    uintptr_t start = arena + upper * half_arena + used[upper] + kGap;
    used[upper] += (size / kGap + 2) * kGap;
    allocated += size;
    prefer_huge_pages(reinterpret_cast<void*>(start), size);
    return &add(start, size, space, "allocation");
  }

  // False unless `address` is the start of a live allocation.
  bool release(uintptr_t address) {
    Region* region = address - arena < 2 * half_arena ? find(address) : nullptr;
    if (!region || region->start != address || region->space == Space::kFreed) return false;
    madvise(reinterpret_cast<void*>(address), region->size, MADV_DONTNEED);
    allocated -= region->size;
    add(address, region->size, Space::kFreed, "freed allocation");
    return true;
  }
};

inline Memory& memory = *new Memory;

}  // namespace oksim
