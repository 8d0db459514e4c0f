// Addresses, loads, stores, atomics and fences.
#pragma once
#include "../ordering.h"
#include "floats.h"

namespace oksim::ptx {

// Finds a byte of shared memory by a pointer or by a 32-bit address. Only `in_cluster` lets the
// address name another block.
inline SharedPlace shared_place(u64 address, size_t bytes, bool in_cluster, uintptr_t site) {
  require_kernel(site);
  SharedPlace place;
  if (address + (1ull << 31) >> 33) place = place_of_pointer(address, Memory::kGap / 2);
  if (!place.owner) {
    Block& owner = in_cluster ? block_of_rank(u32(address) >> kRankShift, site) : *block;
    place = place_in_window(address, owner);
  }
  if (const Region& region = place.region(); !region.holds(place.address(), bytes))
    fail({"out-of-bounds", kError, site},
         format("uses %zu bytes at the shared address 0x%llx (offset %d of the %zu-byte %s)", bytes,
                address, place.offset, region.size, region.name.c_str()),
         "take the address with __cvta_generic_to_shared, and check the offset, which is in bytes",
         cudaErrorIllegalAddress);
  if (place.owner != block) require_present(*place.owner, site);
  return place;
}

inline void require_aligned(uintptr_t address, size_t alignment, uintptr_t site) {
  if (address % alignment) fail_misaligned(address, alignment, site);
}

// The host's address of an operand in the instruction's state space.
inline uintptr_t pointer_of(const Form& f, u64 address, size_t bytes, uintptr_t site) {
  require_kernel(site);
  if (f.is_shared())
    address = shared_place(address, bytes, f.has("shared::cluster"_w), site).address();
  if (!on_running_stack(address)) require_aligned(address, bytes, site);
  return address;
}

// Global, local and constant addresses are the same as generic ones.
Register cvta(Mnemonic mnemonic, Register address) {
  const Form& f = form_of(mnemonic);
  if (!f.is_shared()) return address;
  require_kernel(OKSIM_CALLER);
  if (!f.has("to"_w))
    return place_in_window(address, block_of_rank(u32(address) >> kRankShift, OKSIM_CALLER))
        .address();
  SharedPlace place = place_of_pointer(address, Memory::kGap / 2);
  constexpr u32 kInNoVariable = (1 << kRankShift) - 1024;
  return place.owner ? place.window_address() : kInNoVariable;
}

// NVIDIA's headers declare this built-in function themselves.
OKSIM_EXPORT u32 __nvvm_get_smem_pointer(void* pointer) {
  return cvta("cvta.to.shared", uintptr_t(pointer));
}

Register isspacep(Mnemonic mnemonic, Register address) {
  const Form& f = form_of(mnemonic);
  require_kernel(OKSIM_CALLER);
  if (f.has("local"_w)) return on_running_stack(address);
  const Block* owner = place_of_pointer(address).owner;
  if (f.has("global"_w)) return !owner && !on_running_stack(address);
  return f.has("shared::cluster"_w) ? owner != nullptr : owner == block;
}

Register mapa(Mnemonic mnemonic, Register address, Register rank) {
  require_kernel(OKSIM_CALLER);
  if (form_of(mnemonic).is_shared()) return rank << kRankShift | address % (1 << kRankShift);
  SharedPlace place = place_of_pointer(address, Memory::kGap / 2);
  if (!place.owner) fail_illegal(OKSIM_CALLER, "maps a pointer that is not to shared memory");
  place.owner = &block_of_rank(u32(rank), OKSIM_CALLER);
  return place.address();
}

Register getctarank(Mnemonic mnemonic, Register address) {
  require_kernel(OKSIM_CALLER);
  if (form_of(mnemonic).is_shared()) return u32(address) >> kRankShift;
  const Block* owner = place_of_pointer(address).owner;
  if (!owner)
    fail_illegal(OKSIM_CALLER, "asks for the block of a pointer that is not to shared memory");
  return owner->rank;
}

inline void release_if_asked(const Form& f) {
  if (f.which({"release"_w, "acq_rel"_w})) oksim::fence(!f.has("cta"_w));
}

inline void touch(const Form& f, uintptr_t address, size_t bytes, bool writes, uintptr_t site) {
  if (f.which({"volatile"_w, "cv"_w, "relaxed"_w, "acquire"_w, "release"_w}))
    return on_flag(address, bytes, writes, Access::kScoped, site);
  on_access(address, bytes, writes, site);
}

void load(Mnemonic mnemonic, Vector to, Register address, Register) {
  const Form& f = form_of(mnemonic);
  const size_t each = f.type().bytes(), bytes = each * to.count;
  address = pointer_of(f, address, bytes, OKSIM_CALLER);
  touch(f, address, bytes, false, OKSIM_CALLER);
  // Another worker may be storing a flag and its value as one vector.
  std::lock_guard lock(AddressLock::of(reinterpret_cast<void*>(address)));
  for (int i = 0; i < to.count; ++i) {
    memcpy(&to.at[i], reinterpret_cast<char*>(address) + i * each, each);
    if (f.type().kind == Type::kSigned) to.at[i] = f.type().extended(to.at[i]);
  }
}

void store(Mnemonic mnemonic, Register address, Vector values, Register) {
  const Form& f = form_of(mnemonic);
  const size_t each = f.type().bytes(), bytes = each * values.count;
  address = pointer_of(f, address, bytes, OKSIM_CALLER);
  release_if_asked(f);
  touch(f, address, bytes, true, OKSIM_CALLER);
  std::lock_guard lock(AddressLock::of(reinterpret_cast<void*>(address)));
  for (int i = 0; i < values.count; ++i)
    memcpy(reinterpret_cast<char*>(address) + i * each, &values.at[i], each);
}

// What an atomic operation or a reduction leaves in memory.
inline u64 updated(const Form& f, const Type& type, u64 old, u64 value, u64 swapped = 0,
                   bool in_shared = false) {
  const Word operation = f.which(
      {"add"_w, "min"_w, "max"_w, "inc"_w, "dec"_w, "and"_w, "or"_w, "xor"_w, "exch"_w, "cas"_w});
  // In global memory, an f32 addition flushes subnormal operands and results to zero.
  if (type.is_float() && type.bits == 32 && !in_shared) {
    auto number = [&](u64 bits) { return decode(type, flushed(type, bits)); };
    return flushed(type, encode(type, number(old) + number(value)));
  }
  if (type.is_float()) {
    u64 packed = 0;
    for (int i = 0; i < type.lanes; ++i) {
      double a = decode(type, type.lane(old, i)), b = decode(type, type.lane(value, i));
      double next = operation == "add"_w ? a + b : extreme(a, b, operation == "max"_w, false);
      packed |= encode(type, next) << i * type.bits;
    }
    return packed;
  }
  const __int128 a = type.number(old), b = type.number(value);
  switch (operation) {
    case "add"_w:
      return a + b;
    case "min"_w:
      return std::min(a, b);
    case "max"_w:
      return std::max(a, b);
    case "inc"_w:
      return a >= b ? 0 : a + 1;
    case "dec"_w:
      return a == 0 || a > b ? b : a - 1;
    case "and"_w:
      return a & b;
    case "or"_w:
      return a | b;
    case "xor"_w:
      return a ^ b;
    case "exch"_w:
      return b;
    default:
      return a == b ? swapped : a;
  }
}

inline void update(const Form& f, Register* old, u64 address, Vector values, u64 swapped,
                   uintptr_t site) {
  const size_t each = f.type().bytes();
  char* pointer = reinterpret_cast<char*>(pointer_of(f, address, each * values.count, site));
  const Atomic kind = f.has("cas"_w)                ? Atomic::kCompareAndSwap
                      : old && !f.type().is_float() ? Atomic::kMayPoll
                                                    : Atomic::kUpdate;
  const bool in_shared = f.is_shared() || (!f.has("global"_w) && place_of_pointer(address).owner);
  release_if_asked(f);
  for (int i = 0; i < values.count; ++i, pointer += each) {
    u64 before = begin_atomic(pointer, each, kind, site);
    atomic_store(pointer, each, kind,
                 updated(f, f.type(), before, values.at[i], swapped, in_shared));
    if (old) old[i] = before;
  }
}

void atom(Mnemonic mnemonic, Vector old, Register address, Vector values, Register swapped,
          Register) {
  if (old.count != values.count) fail_illegal(OKSIM_CALLER, "gives atom vectors of two lengths");
  update(form_of(mnemonic), old.at, address, values, swapped, OKSIM_CALLER);
}

void red(Mnemonic mnemonic, Register address, Vector values, Register) {
  update(form_of(mnemonic), nullptr, address, values, 0, OKSIM_CALLER);
}

void fence(Mnemonic mnemonic) { oksim::fence(!form_of(mnemonic).has("cta"_w)); }

void fence_proxy(Mnemonic) {
  if (checking) block->proxy_fenced = races.advance();
}

}  // namespace oksim::ptx
