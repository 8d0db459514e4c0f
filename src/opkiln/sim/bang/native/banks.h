// The layout of WRAM, from which the matrix unit reads 64 filters at once.
//
// WRAM is cut into banks of equal size: 16 that hold four filters each, or with `#pragma bang
// walign(64)` 64 that hold one. A variable has the same part of every bank, and a pointer to it is
// an address in the first. A plain copy gives each bank an equal share of its bytes, whereas a
// strided copy goes to exactly the addresses that it names.
#pragma once
#include "state.h"

namespace oksim {

constexpr size_t kFiltersAtOnce = 64;
constexpr const char* kBanksHint =
    "a plain copy is shared evenly among WRAM's banks, so copy whole groups of 64 filters. A "
    "pointer counts within one bank, so after a copy of S bytes the next goes S / 16 bytes on";

struct Banks {
  size_t count, stride;

  explicit Banks(size_t count) : count(count), stride(launch.device().wram / count) {}

  // Where a filter of `bytes` bytes starts, counted from the first.
  size_t offset_of(size_t filter, size_t bytes) const {
    const size_t each = kFiltersAtOnce / count, lane = filter % kFiltersAtOnce;
    return lane / each * stride + (filter / kFiltersAtOnce * each + lane % each) * bytes;
  }
};

// The banks of the variable at `address`. Any other memory is refused later, when it is located.
inline Banks banks_at(uintptr_t address) {
  const Region* region = memory.near(address);
  return Banks(region && region->banks ? region->banks : 16);
}

// A build may ask for 64 banks by a flag, which the source does not show. Its strides do.
inline void notice_banks(const Span& span) {
  const long long stride = Banks(64).stride;
  if ((span.walk.inner > 1 && span.walk.inner_stride == stride) ||
      (span.walk.outer > 1 && span.walk.outer_stride == stride))
    span.region->banks = 64;
}

inline void check_share_of_banks(const Span& span, const char* action, uintptr_t site) {
  const Region& region = *span.region;
  const Banks banks(region.banks);
  const size_t share = (region.declared_size + banks.count - 1) / banks.count;
  span.for_each_run([&](uintptr_t begin, uintptr_t end) {
    const size_t offset = (begin - region.start) % banks.stride;
    if (share >= banks.stride || offset + (end - begin) <= share) return;
    tell({"out-of-bounds", kError, site}, [&] {
      return format(
          "%s %zu bytes at offset %zu of a bank, and the WRAM variable %s has %zu in each of %zu banks",
          action, end - begin, offset, region.name.c_str(), share, banks.count);
    }, kBanksHint);
  });
}

// The last matrix product whose weights had not all been written.
inline uintptr_t short_of_weights;

}  // namespace oksim
