// The check of one memory access: is it inside something, does it read a value, does it race?
#pragma once
#include "counters.h"
#include "threads.h"
#include "tracing.h"

namespace oksim {

// Point a shared variable at the running block's shadow of it.
inline void attach_shadow(Block& b, u32 variable) {
  Region& region = launch.shared[variable];
  Shadow& shadow = b.shared[variable].shadow;
  if (!shadow.cells.get()) shadow = {Zeros<Cell>(region.words()), Zeros<u8>(region.words())};
  region.cells = shadow.cells.get();
  region.written = shadow.written.get();
}

// The region that an address most likely belongs to, for a message.
inline const Region* nearest_region(uintptr_t address) {
  const Region* nearest = nullptr;
  size_t least = 16 << 20;
  auto consider = [&](const Region& region) {
    size_t distance = address < region.start
                          ? region.start - address
                          : std::max(address - region.start, region.size) - region.size;
    if (distance < least) nearest = &region, least = distance;
  };
  for (auto& entry : memory.regions)
    if (entry.second.space != Space::kVariable || entry.second.holds(address, 1))
      consider(entry.second);
  if (running)
    for (const Region& region : launch.shared)
      if (region.space == Space::kShared) consider(region);
  // Shared variables lie in the host's heap, so mere nearness says little.
  return nearest && (nearest->space != Space::kShared || least < Memory::kGap / 2) ? nearest
                                                                                   : nullptr;
}

inline std::string place(uintptr_t address, size_t size) {
  const Region* region = nearest_region(address);
  return region ? place(address, size, *region)
                : format("%zu byte%s at 0x%zx", size, size == 1 ? "" : "s", address);
}

[[noreturn]] OKSIM_COLD inline void fail_out_of_bounds(uintptr_t address, size_t size,
                                                       const Site& site) {
  const Region* region = nearest_region(address);
  const char* hint =
      "pass memory from cudaMalloc, not a pointer to the host's or to another thread's local "
      "variable";
  if (region) hint = "check the index against the size, in the last block too";
  if (region && region->space == Space::kFreed) hint = "free it only after its last use";
  if (region && region == &launch.shared.back())
    hint = "the third launch argument is the size of this memory, in bytes";
  fail({"out-of-bounds", kError, site.address},
       (site.writes ? "writes " : "reads ") + place(address, size) +
           (region ? "" : ", which is not device memory"),
       hint, cudaErrorIllegalAddress);
}

__attribute__((noinline)) inline Region* locate(uintptr_t address, size_t size, const Site& site) {
  for (u32 variable = 0; variable < launch.shared.size(); ++variable) {
    Region& region = launch.shared[variable];
    if (!region.holds(address, size)) continue;
    if (!region.cells && region.space == Space::kShared) {
      launch.shared_used.push_back(variable);
      attach_shadow(*block, variable);
    }
    return &region;
  }
  Region* region = memory.find(address);
  if (!region) region = launch.image.holds(address, size) ? &launch.image : &launch.runtime_image;
  if (!region->holds(address, size) || region->space == Space::kFreed)
    fail_out_of_bounds(address, size, site);
  if (!region->cells && region->space != Space::kUnchecked) {
    region->shadow.cells = Zeros<Cell>(region->words());
    region->cells = region->shadow.cells.get();
  }
  return region;
}

// A struct with padding is rightly copied with some bytes unset, so only a wholly unset read is an
// error.
OKSIM_COLD inline void tell_of_unset(uintptr_t address, size_t size, const Site& site,
                                     bool wholly) {
  Finding finding{"uninitialized", wholly ? kError : kWarning, site.address};
  if (!report.is_new(finding)) return;
  report.add(
      finding,
      who() + " reads " + place(address, size, *site.region) +
          (wholly ? " that nothing has written" : ", of which some were never written"),
      site.region->space == Space::kShared
          ? "shared memory starts undefined in every block: write it, then call __syncthreads()"
          : "new device memory is undefined: fill it with cudaMemset, cudaMemcpy or a kernel");
}

OKSIM_INLINE void check(uintptr_t address, size_t size, bool writes, Access access,
                        uintptr_t caller, bool counted = true) {
  if (writes) races.settle();
  u32 number = sites.number(caller, writes, access);
  Site& site = sites.slots[number];
  if (!site.region->holds(address, size)) site.region = locate(address, size, site);
  Region& region = *site.region;
  if (region.space == Space::kUnchecked) return;

  size_t begin = address - region.start, end = begin + size;
  u32 any_set = 0, any_unset = 0;
  for (size_t word = begin / 4; 4 * word < end; ++word) {
    u32 bytes = bytes_in_word(word, begin, end);
    races.visit(region, word, races.record(bytes, number, writes, access != Access::kPlain));
    if (!region.written) continue;
    any_set |= bytes & region.written[word];
    any_unset |= bytes & ~region.written[word];
    if (writes) region.written[word] |= bytes;
  }
  if (any_unset && (!writes || access >= Access::kAtomic))
    tell_of_unset(address, size, site, !any_set);

  block->stamp_used = true;
  if (writes) running->history.wrote = true;
  if (access == Access::kPlain) launch.idle_polls = 0, block->has_news |= writes;
  if (options.count && counted && region.space != Space::kVariable)
    counters.add(number, region, address, size);
}

[[noreturn]] OKSIM_COLD inline void fail_on_host(uintptr_t address, size_t size, bool writes,
                                                 uintptr_t site) {
  report.add({"out-of-bounds", kError, site},
             (writes ? "host code writes device memory: " : "host code reads device memory: ") +
                 place(address, size),
             "copy it with cudaMemcpy, or allocate it with cudaMallocManaged");
  exit(1);
}

inline void make_room_to_count() {
  if (counters.is_crowded() && !races.has_suspects()) give_way();
}

// The commonest access by far: a known site reads a whole word that is set, and races with nothing.
OKSIM_INLINE bool read_quickly(uintptr_t address, size_t size, uintptr_t caller) {
  u32 number = Sites::first_slot(caller, false);
  if (size != 4 || !sites.is_at(number, caller, false) || options.count) return false;
  Region& region = *sites.slots[number].region;
  size_t offset = address - region.start, word = offset / 4;
  if (offset % 4 || word >= region.size / 4 || !region.cells) return false;
  if (region.written && region.written[word] != 15) return false;
  block->stamp_used = true;
  launch.idle_polls = 0;
  return races.join_quickly(region, word, races.record(15, number, false, false));
}

__attribute__((noinline)) inline void check_read(uintptr_t address, size_t size, uintptr_t site) {
  make_room_to_count();
  check(address, size, false, Access::kPlain, site);
}
__attribute__((noinline)) inline void check_write(uintptr_t address, size_t size, uintptr_t site) {
  make_room_to_count();
  check(address, size, true, Access::kPlain, site);
}

// False for host code, and for a thread's own variables and parameters.
OKSIM_INLINE bool is_device_access(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  if (on_running_stack(address)) return false;
  if (in_kernel())
    return address - uintptr_t(launch.call.parameters) >= launch.call.parameter_bytes;
  if (memory.is_device(address)) fail_on_host(address, size, writes, site);
  return false;
}

OKSIM_INLINE void on_access(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  if (!options.check || !is_device_access(address, size, writes, site)) return;
  if (writes) return check_write(address, size, site);
  if (!read_quickly(address, size, site)) check_read(address, size, site);
}

[[noreturn]] OKSIM_COLD inline void fail_misaligned(uintptr_t address, size_t alignment,
                                                    uintptr_t site) {
  const Region* region = nearest_region(address);
  std::string where = region ? format(" (offset %zd of the %zu-byte %s)", address - region->start,
                                      region->size, region->name.c_str())
                             : "";
  fail({"misaligned", kError, site},
       format("uses address 0x%zx%s, which is not a multiple of %zu", address, where.c_str(),
              alignment),
       "a wide access needs an address that is a multiple of its width; check the offset and the "
       "row length",
       cudaErrorMisalignedAddress);
}

void require_aligned(const void* address, size_t alignment) {
  if (uintptr_t(address) % alignment) fail_misaligned(uintptr_t(address), alignment, OKSIM_CALLER);
}

// -fsanitize=alignment and -fsanitize=bounds call these, with what only the compiler knows.
struct SourceLocation {
  const char* file;
  u32 line, column;
};
struct TypeDescription {
  unsigned short kind, info;
  char name[1];
};
struct Mismatch {
  SourceLocation location;
  const TypeDescription* type;
  u8 log_alignment;
};
struct BadIndex {
  SourceLocation location;
  const TypeDescription *array, *index;
};

OKSIM_EXPORT void __ubsan_handle_type_mismatch_v1(const Mismatch* what, uintptr_t address) {
  // A thread's own arrays live in registers on a GPU, where they have no address to misalign.
  if (in_kernel() && !on_running_stack(address))
    fail_misaligned(address, size_t(1) << what->log_alignment, OKSIM_CALLER);
}

// Only a warning, since tile[0][i] may stay inside the array. If it does not, an error follows.
OKSIM_EXPORT void __ubsan_handle_out_of_bounds(const BadIndex* what, uintptr_t index) {
  Finding finding{"out-of-bounds", kWarning, OKSIM_CALLER};
  if (!in_kernel() || !report.is_new(finding)) return;
  long long value = what->index->info == (5 << 1 | 1) ? int(index) : index;  // 11 describes `int`
  report.add(finding,
             who() + format(" uses index %lld in an array of type %s", value,
                            static_cast<const char*>(what->array->name)),
             "check the index against the array's size");
}

}  // namespace oksim
