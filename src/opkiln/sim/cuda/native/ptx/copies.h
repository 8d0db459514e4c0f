// cp.async, st.async, and bulk copies of plain runs of bytes.
#pragma once
#include "background.h"

namespace oksim::ptx {

// Marks the bytes of a cp.async's target as pending, or as no longer so.
inline void mark_pending(const AsyncCopy& copy, bool is_pending) {
  const uintptr_t to = uintptr_t(copy.to);
  Region& region = *sites.slots[visit_site(to, copy.bytes, true, Access::kPlain, copy.site)].region;
  for (size_t at = to - region.start; region.written && at < to - region.start + copy.bytes;
       at += 4)
    region.written[at / 4] = (region.written[at / 4] & 15) | (is_pending ? 0xf0 : 0);
}

inline void land(const AsyncCopy& copy) {
  memset(copy.to, 0, copy.bytes);
  memcpy(copy.to, copy.from, copy.source_bytes);
}

// The copy lands only when it is waited for, so a missing wait also gives wrong results.
void cp_async(Mnemonic mnemonic, Register to, Register from, Register bytes, Register source_bytes,
              Register policy) {
  const uintptr_t site = OKSIM_CALLER;
  // The last operand is the cache policy if there is one, and then no size need come before it.
  if (source_bytes == ~0ull || (form_of(mnemonic).has("L2::cache_hint"_w) && policy == ~0ull))
    source_bytes = bytes;
  if ((bytes != 4 && bytes != 8 && bytes != 16) || u32(source_bytes) > bytes)
    fail_illegal(site, format("asks cp.async for %u of %llu bytes", u32(source_bytes), bytes),
                 "it copies 4, 8 or 16 bytes, of which the source may give fewer");
  to = shared_place(to, bytes, false, site).address();
  require_aligned(to, bytes, site);
  if (u32(source_bytes)) require_aligned(from, bytes, site);
  AsyncCopy copy{reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes,
                 u32(source_bytes),           running->history.copy_groups,  site};
  running->copies.push_back(copy);
  running->history.has_leftovers = true;
  if (!checking) return;
  if (copy.source_bytes) on_access(from, copy.source_bytes, false, site);
  mark_pending(copy, false);  // Two copies to one place are judged as two writes are.
  check_write(to, bytes, site);
  mark_pending(copy, true);
}

void cp_async_commit(Mnemonic) {
  require_kernel(OKSIM_CALLER);
  ++running->history.copy_groups;
}

void cp_async_wait(Mnemonic mnemonic, Register groups_left) {
  require_kernel(OKSIM_CALLER);
  running->history.copy_groups += form_of(mnemonic).has("wait_all"_w);
  end_groups(running->copies, running->history.copy_groups, groups_left, [](const AsyncCopy& copy) {
    if (checking) {
      mark_pending(copy, false);
      check(uintptr_t(copy.to), copy.bytes, true, Access::kPlain, copy.site, false);
    }
    land(copy);
  });
}

// The mbarrier gets an arrival when this thread's copies so far have landed, which is now.
void cp_async_arrive(Mnemonic mnemonic, Register address) {
  const Form& f = form_of(mnemonic);
  Mbarrier barrier(f, address, OKSIM_CALLER);
  MbarrierOrder* order = checking ? &barrier.order() : nullptr;
  for (const AsyncCopy& copy : running->copies) {
    if (order) {
      mark_pending(copy, false);
      check_reported_write(uintptr_t(copy.to), copy.bytes, barrier, *order, copy.site);
    }
    land(copy);
  }
  running->copies.clear();
  if (order) races.release_copies(barrier.owner(), *order);
  if (!f.has("noinc"_w)) barrier.expect_arrival();
  barrier.arrive(1, false, false);
}

// One block's share of a copy into shared memory, which reports to an mbarrier there.
class Delivery {
 public:
  Delivery(Mbarrier barrier, uintptr_t site)
      : barrier_(barrier), order_(checking ? &barrier.order() : nullptr), site_(site) {}

  void write(uintptr_t to, const void* from, size_t bytes) {
    if (order_) check_reported_write(to, bytes, barrier_, *order_, site_);
    memcpy(reinterpret_cast<void*>(to), from, bytes);
    bytes_ += bytes;
  }

  void finish() {
    if (order_) races.release_copies(barrier_.owner(), *order_);
    barrier_.add_bytes(-bytes_);
  }

 private:
  Mbarrier barrier_;
  MbarrierOrder* const order_;
  const uintptr_t site_;
  long long bytes_ = 0;
};

// Calls fill(delivery, place) for each block that a load goes to.
template <class Fill>
void deliver(const Form& f, u64 to, size_t bytes, u64 mbarrier, u64 blocks, uintptr_t site,
             Fill fill) {
  const bool is_multicast = f.has("multicast::cluster"_w);
  const bool names_block = f.has("shared::cluster"_w) && !is_multicast;
  SharedPlace place = shared_place(to, bytes, names_block, site);
  const Mbarrier barrier(shared_place(mbarrier, 8, names_block, site), site);
  if (&barrier.owner() != place.owner)
    fail_illegal(site, "copies to one block, and reports to an mbarrier in another");
  for_each_lane(is_multicast ? blocks & 0xffff : 1u << place.owner->rank, [&](u32 rank) {
    place.owner = &block_of_rank(rank, site);
    if (place.owner != block) require_present(*place.owner, site);
    Delivery delivery(barrier.in(*place.owner), site);
    fill(delivery, place);
    delivery.finish();
  });
}

void st_async(Mnemonic mnemonic, Register to, Vector values, Register barrier) {
  const Form& f = form_of(mnemonic);
  const size_t each = f.type().bytes(), bytes = each * values.count;
  const uintptr_t site = OKSIM_CALLER;
  deliver(f, to, bytes, barrier, 0, site, [&](Delivery& delivery, const SharedPlace& place) {
    require_aligned(place.address(), bytes, site);
    for (int i = 0; i < values.count; ++i)
      delivery.write(place.address() + i * each, &values.at[i], each);
  });
}

inline void require_bulk_size(u64 bytes, uintptr_t site) {
  if (bytes % 16)
    fail_illegal(site, format("asks for a bulk copy of %llu bytes", bytes),
                 "the size must be a multiple of 16");
}

void bulk_load(Mnemonic mnemonic, Register to, Register from, Register bytes, Register barrier,
               Register blocks, Register) {
  const Form& f = form_of(mnemonic);
  const uintptr_t site = OKSIM_CALLER;
  require_bulk_size(bytes = u32(bytes), site);
  if (!f.has("global"_w)) from = shared_place(from, bytes, false, site).address();
  require_aligned(from, 16, site);
  if (checking && bytes) check(from, bytes, false, Access::kPlain, site, false);
  if (counting && bytes && f.has("global"_w)) counters.add_bulk(site, from, bytes, false);
  deliver(f, to, bytes, barrier, blocks, site, [&](Delivery& delivery, const SharedPlace& place) {
    require_aligned(place.address(), 16, site);
    delivery.write(place.address(), reinterpret_cast<void*>(from), bytes);
  });
}

// Stores a run of shared memory to global memory, or combines it with what is there.
inline void store_run(const Form& f, const Type& type, uintptr_t to, uintptr_t from, size_t bytes,
                      uintptr_t site) {
  const bool reduces = f.has("reduce"_w);
  start_read(running->bulk_reads, running->history.bulk_groups, from, bytes, site);
  if (checking) check(to, bytes, true, reduces ? Access::kAtomic : Access::kPlain, site, false);
  if (counting) counters.add_bulk(site, to, bytes, true);
  char *target = reinterpret_cast<char*>(to), *source = reinterpret_cast<char*>(from);
  if (!reduces) return void(memcpy(target, source, bytes));
  for (size_t at = 0, each = type.bytes(); at < bytes; at += each) {
    std::lock_guard lock(AddressLock::of(target + at));
    u64 old = 0, value = 0;
    memcpy(&old, target + at, each);
    memcpy(&value, source + at, each);
    value = updated(f, type, old, value);
    memcpy(target + at, &value, each);
  }
}

void bulk_store(Mnemonic mnemonic, Register to, Register from, Register bytes, Register) {
  const Form& f = form_of(mnemonic);
  const uintptr_t site = OKSIM_CALLER;
  require_bulk_size(bytes = u32(bytes), site);
  if (f.has("reduce"_w) && !f.type().bytes()) fail_illegal(site, "asks for a reduction of no type");
  from = shared_place(from, bytes, false, site).address();
  require_aligned(from, 16, site);
  require_aligned(to, 16, site);
  if (bytes) store_run(f, f.type(), to, from, bytes, site);
  stamp_reads(running->bulk_reads);
}

void bulk_commit(Mnemonic) {
  require_kernel(OKSIM_CALLER);
  ++running->history.bulk_groups;
}

void bulk_wait(Mnemonic, Register groups_left) {
  require_kernel(OKSIM_CALLER);
  end_reads(running->bulk_reads, running->history.bulk_groups, groups_left);
}

}  // namespace oksim::ptx
