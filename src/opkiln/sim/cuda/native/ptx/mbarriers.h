// An mbarrier counts arrivals of threads and bytes of copies, and flips its phase when it has all.
#pragma once
#include "memory.h"

namespace oksim::ptx {

class Mbarrier {
 public:
  Mbarrier(const SharedPlace& place, uintptr_t site) : place_(place), site_(site) {
    require_aligned(place.address(), 8, site);
  }
  Mbarrier(const Form& f, u64 address, uintptr_t site)
      : Mbarrier(shared_place(address, 8, f.has("shared::cluster"_w), site), site) {}

  // The same barrier in another block of the cluster.
  Mbarrier in(Block& owner) const { return {{&owner, place_.variable, place_.offset}, site_}; }
  Block& owner() const { return *place_.owner; }

  void init(u64 arrivals) {
    if (arrivals - 1 >= kMostCount)
      fail_illegal(site_, format("initializes an mbarrier for %llu arrivals", arrivals));
    counts() = {0, arrivals, arrivals, 0};
    if (!checking) return;
    check(place_.address(), 8, true, Access::kPlain, site_, false);
    auto [entry, is_new] = owner().mbarriers.try_emplace(place_.key());
    entry->second = {is_new ? u32(owner().mbarriers.size() - 1) : entry->second.number};
  }

  // The checker's record. Another thread's use must be ordered after the init, as a read would be.
  MbarrierOrder& order() const {
    auto found = owner().mbarriers.find(place_.key());
    if (found == owner().mbarriers.end())
      fail({"uninitialized", kError, site_},
           "uses an mbarrier that nothing has initialized: " +
               oksim::place(place_.address(), 8, place_.region()),
           "let one thread call mbarrier.init, and synchronize before its first use",
           cudaErrorIllegalInstruction);
    if (&owner() == block) check(place_.address(), 8, false, Access::kPlain, site_, false);
    return found->second;
  }

  // Returns the state before the arrival, which a wait may name.
  u64 arrive(u32 count, bool drops, bool releases) {
    if (checking && releases) races.release(order().gathering);
    Counts before = counts();
    if (count > before.pending)
      fail({"barrier", kError, site_},
           format("arrives at an mbarrier whose phase has had all of its %u arrivals",
                  u32(before.expected)),
           "check the count that mbarrier.init was given", cudaErrorIllegalInstruction);
    counts().pending -= count;
    counts().expected -= drops ? count : 0;
    flip_if_complete();
    return same_bits<u64>(before);
  }

  void expect_arrival() { ++counts().pending; }

  // Bytes that are expected count up, and those that have landed count down.
  void add_bytes(long long bytes) {
    counts().bytes += bytes;
    flip_if_complete();
  }

  // Whether the phase with this parity has ended. Waiting may end early, as try_wait's does.
  bool wait(u32 parity, bool sleeps) {
    MbarrierOrder* record = checking ? &order() : nullptr;
    if (counts().phase != parity) {
      if (record) races.learn(*running, record->completed);
      return true;
    }
    if (sleeps) return sleep_at(place_.key(), describe, site_, true);
    running->site = site_;
    note_poll(place_.address());
    give_way();
    return false;
  }

  static u32 phase_in(u64 state) { return same_bits<Counts>(state).phase; }
  static u32 pending_in(u64 state) { return same_bits<Counts>(state).pending; }

 private:
  static constexpr u64 kMostCount = (1 << 20) - 1;
  struct Counts {
    long long bytes : 23;
    u64 expected : 20, pending : 20, phase : 1;
  };
  const SharedPlace place_;
  const uintptr_t site_;

  Counts& counts() const { return *reinterpret_cast<Counts*>(place_.address()); }

  void flip_if_complete() {
    Counts& now = counts();
    block->cluster->fruitless_wakings = 0;
    if (now.pending || now.bytes) return;
    now.phase ^= 1;
    now.pending = now.expected;
    Knowledge news;
    if (checking) news = order().completed = order().gathering.result();
    open_for_sleepers(place_.key(), news);
  }

  // This runs in the scheduler, with the memory of the last block to run still in place.
  static std::string describe(const Sleeper& sleeper) {
    SharedPlace place{sleeper.block, u32(sleeper.barrier >> 32) % (1 << 24), u32(sleeper.barrier)};
    Counts now = *reinterpret_cast<Counts*>(place.address());
    return format(
        " waits for a phase of an mbarrier that still lacks %u of %u arrivals and %d bytes",
        u32(now.pending), u32(now.expected), int(now.bytes));
  }
};

void mbarrier_init(Mnemonic mnemonic, Register barrier, Register arrivals) {
  Mbarrier(form_of(mnemonic), barrier, OKSIM_CALLER).init(u32(arrivals));
}

void mbarrier_inval(Mnemonic mnemonic, Register barrier) {
  Mbarrier invalid(form_of(mnemonic), barrier, OKSIM_CALLER);
  if (checking) invalid.order();
}

Register mbarrier_arrive(Mnemonic mnemonic, Register address, Register count_or_bytes) {
  const Form& f = form_of(mnemonic);
  Mbarrier barrier(f, address, OKSIM_CALLER);
  if (checking) barrier.order();
  const bool expects = f.has("expect_tx"_w);
  if (expects) barrier.add_bytes(u32(count_or_bytes));
  return barrier.arrive(expects ? 1 : count_or_bytes, f.has("arrive_drop"_w), !f.has("relaxed"_w));
}

void mbarrier_bytes(Mnemonic mnemonic, Register barrier, Register bytes) {
  const Form& f = form_of(mnemonic);
  Mbarrier(f, barrier, OKSIM_CALLER).add_bytes(f.has("expect_tx"_w) ? int(bytes) : -int(bytes));
}

Register mbarrier_wait(Mnemonic mnemonic, Register barrier, Register state_or_parity, Register) {
  const Form& f = form_of(mnemonic);
  u32 parity = f.has("parity"_w) ? state_or_parity & 1 : Mbarrier::phase_in(state_or_parity);
  return Mbarrier(f, barrier, OKSIM_CALLER).wait(parity, f.has("try_wait"_w));
}

Register mbarrier_pending_count(Mnemonic, Register state) { return Mbarrier::pending_in(state); }

}  // namespace oksim::ptx
