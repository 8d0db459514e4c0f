// How the threads of one block take turns, and where they wait for each other.
//
// One fiber runs thread after thread. Another is needed only when a thread has to wait, so a
// kernel with no barrier never switches at all.
#pragma once
#include "budget.h"
#include "races.h"

namespace oksim {

inline void run_threads();

inline Thread* idle_fiber() {
  if (worker->idle_fibers.empty()) {
    static std::atomic<size_t> made;
    bool has_guard = made++ < Fiber::kMostGuarded || worker->fibers.size() < kMostThreads / 16;
    Thread* fiber = worker->fibers.emplace_back(std::make_unique<Thread>(has_guard)).get();
    fiber->start_at(run_threads);
    return fiber;
  }
  Thread* fiber = worker->idle_fibers.back();
  worker->idle_fibers.pop_back();
  return fiber;
}

// Leave `from` for the block's next thread, or for the scheduler once the turn is over.
inline void pass_on(Context& from) {
  Thread* next;
  if (!block->ready.empty()) {
    next = block->ready.back();
    block->ready.pop_back();
    if (block->ready.size() > 1) block->ready.end()[-2]->prefetch();
  } else if (block->started < launch.threads) {
    next = idle_fiber();
  } else {
    return from.switch_to(worker->scheduler);
  }
  if (checking) ++checked_switches;
  running = next;
  running_stack = uintptr_t(next->stack);
  builtin::threadIdx = next->index;
  if (next != &from) from.switch_to(*next);
}

// Until the block's next turn.
inline void give_way() {
  races.settle();
  block->later.push_back(running);
  pass_on(*running);
}

// Sleeps until `open_for_sleepers` names the barrier. Returns false if it gave up instead.
inline bool sleep_at(u64 barrier, std::string (*describe)(const Sleeper&), uintptr_t site,
                     bool may_give_up = false) {
  races.settle();
  Thread& self = *running;
  self.site = site;
  self.history.was_woken = false;
  block->cluster->sleepers.push_back({&self, block, barrier, describe, may_give_up});
  pass_on(self);
  return self.history.was_woken;
}

// Lets the chosen sleepers run in their blocks' next turns, and returns whether there were any.
template <class Choose>
bool wake(Cluster& cluster, Choose choose) {
  size_t kept = 0, count = cluster.sleepers.size();
  for (const Sleeper& sleeper : cluster.sleepers) {
    if (choose(sleeper)) {
      sleeper.block->later.push_back(sleeper.thread);
    } else {
      cluster.sleepers[kept++] = sleeper;
    }
  }
  cluster.sleepers.resize(kept);
  return kept < count;
}

inline void open_for_sleepers(u64 barrier, const Knowledge& news) {
  block->cluster->fruitless_wakings = worker->idle_polls = 0;
  wake(*block->cluster, [&](const Sleeper& sleeper) {
    if (sleeper.barrier != barrier) return false;
    races.learn(*sleeper.thread, news);
    return sleeper.thread->history.was_woken = true;
  });
}

constexpr u64 kClusterBarrier = ~0ull;

inline void open_cluster_barrier_if_full() {
  auto& barrier = block->cluster->barrier;
  if (!barrier.arrived || barrier.arrived < block->cluster->live) return;
  barrier.arrived = 0;
  ++barrier.phase;
  if (checking) barrier.completed = barrier.gathering.result();
  open_for_sleepers(kClusterBarrier, barrier.completed);
}

// Barriers. A thread that has returned counts as arrived, as it does on a GPU.

OKSIM_COLD inline void tell_of_skipper() {
  bool wrote = block->skipper.wrote;
  Finding finding{"barrier", wrote ? kError : kWarning, block->at_barrier[0]->site};
  if (!report.is_new(finding)) return;
  report.add(finding,
             launch.call.name + (": " + thread_name(block->at_barrier[0]->id, block->id)) +
                 " waits at a barrier that thread " +
                 spelled(launch.indices[block->skipper.thread]) +
                 (wrote ? " skips, though it writes memory" : " skips"),
             "every thread of a block must reach the same __syncthreads(); move it out of the "
             "condition or loop");
}

inline void open_barrier() {
  if (checking) {
    if (block->skipper.thread >= 0) tell_of_skipper();
    races.pass_barrier();
  }
  block->last_votes = block->votes;
  block->votes = 0;
  block->later.swap(block->at_barrier);
}

OKSIM_COLD inline void tell_of_other_barrier(uintptr_t site) {
  Thread* first = block->at_barrier[0];
  Finding finding{"barrier", kError, site, first->site};
  if (!report.is_new(finding)) return;
  report.add(
      finding,
      who() + " waits at this barrier while thread " + spelled(first->index) + " waits at {other}",
      "every thread of a block must reach the same __syncthreads(); move it out of the branches");
}

OKSIM_INLINE u32 block_barrier(bool vote, int line, uintptr_t site) {
  require_kernel(site);
  Thread& self = *running;
  Block& b = *block;
  if (checking) {
    races.settle();
    self.site = site;
    self.history.wrote = false;
    // Barriers are told apart by line, since a compiler may copy one call to two addresses. One
    // with no line matches any other.
    if (b.at_barrier.empty()) b.barrier_line = line;
    if (line && b.barrier_line && b.barrier_line != line) tell_of_other_barrier(self.site);
  }
  b.votes += vote;
  b.at_barrier.push_back(&self);
  if (b.at_barrier.size() == b.live) open_barrier();
  pass_on(self);
  return b.last_votes;
}

unsigned barrier(bool vote, int line) { return block_barrier(vote, line, OKSIM_CALLER); }

// Warp operations. Each lane leaves its operand, and the last to arrive computes for them all.

inline void try_to_combine(Warp& warp, const Thread& member) {
  u32 lanes = member.mask & warp.live;
  if (lanes & ~warp.arrived) return;
  bool agree = true;
  for_each_lane(lanes, [&](u32 lane) {
    agree &= warp.lanes[lane]->mask == member.mask && warp.lanes[lane]->combine == member.combine;
  });
  if (!agree) return;  // some are still in an earlier operation, or else it ends as a deadlock
  member.combine(warp, lanes);
  if (checking) races.pass_warp_operation(warp, member.mask, lanes);
  warp.arrived &= ~lanes;
  for (int lane = 31; lane >= 0; --lane)
    if (lanes >> lane & 1) block->ready.push_back(warp.lanes[lane]);
}

inline void join_warp(u32 mask, Combine combine, void* operand, uintptr_t site) {
  require_kernel(site);
  Thread& self = *running;
  Warp& warp = my_warp();
  races.settle();
  if (!(mask >> self.lane() & 1))
    fail({"barrier", kError, site},
         format("is lane %u, which the mask 0x%08x of its warp operation leaves out", self.lane(),
                mask),
         "the mask must name exactly the lanes that make the call", cudaErrorIllegalInstruction);
  self.mask = mask, self.combine = combine, self.operand = operand, self.site = site;
  warp.lanes[self.lane()] = &self;
  warp.arrived |= 1u << self.lane();
  try_to_combine(warp, self);
  pass_on(self);
}

// The life of a thread.

void reach_end() { running->history.reached_end = true; }

OKSIM_COLD inline void drop_leftovers(Thread& self) {
  self.copies.clear();
  for (auto* uses : {&self.bulk_reads, &self.wgmma_reads, &self.accumulators}) uses->clear();
  self.registers.clear();
  self.known = nullptr;
}

inline void retire(Thread& self, Block& b) {
  if (checking) {
    races.settle();
    worker->idle_polls = 0;
    if (self.history.reached_end && !b.skipper.wrote)
      b.skipper = {int(self.id), self.history.wrote};
  }
  Warp& warp = b.warps[self.id / 32];
  warp.live &= ~(1u << self.lane());
  --b.live;
  --b.cluster->live;
  if (self.history.has_leftovers) drop_leftovers(self);
  if (launch.has_clusters) {
    b.cluster->barrier.arrived -= self.history.cluster_arrivals > b.cluster->barrier.phase;
    open_cluster_barrier_if_full();
  }
  // Others may have been waiting for this thread alone.
  for_each_lane(warp.arrived, [&](u32 lane) {
    if (warp.arrived >> lane & 1) try_to_combine(warp, *warp.lanes[lane]);
  });
  if (!b.at_barrier.empty() && b.at_barrier.size() == b.live) open_barrier();
}

inline void run_threads() {
  for (Thread& self = *running;;) {
    Block& b = *block;
    while (b.started < launch.threads && b.ready.empty()) {
      self.id = b.started++;
      builtin::threadIdx = self.index = launch.indices[self.id];
      self.history = {};
      launch.call.thread(launch.call.parameters);
      retire(self, b);
    }
    worker->idle_fibers.push_back(&self);
    pass_on(self);
  }
}

// Ends the thread from any depth of calls. Its fiber starts afresh.
[[noreturn]] inline void exit_thread() {
  retire(*running, *block);
  running->start_at(run_threads);
  Context abandoned;
  abandoned.switch_to(*running);
  abort();
}

}  // namespace oksim
