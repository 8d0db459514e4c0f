// How the threads of one block take turns, and where they wait for each other.
//
// One fiber runs thread after thread. Another is needed only when a thread has to wait, so a
// kernel with no barrier never switches at all.
#pragma once
#include "races.h"

namespace oksim {

inline std::vector<std::unique_ptr<Thread>> all_fibers;
inline std::vector<Thread*> idle_fibers;

inline void run_threads();

inline Thread* idle_fiber() {
  if (idle_fibers.empty()) {
    all_fibers.push_back(std::make_unique<Thread>());
    all_fibers.back()->start_at(run_threads);
    return all_fibers.back().get();
  }
  Thread* fiber = idle_fibers.back();
  idle_fibers.pop_back();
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
    return from.switch_to(scheduler);
  }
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

inline void require_kernel(uintptr_t site) {
  if (running) return;
  report.add({"crash", kError, site}, "host code calls a function that only a kernel may call", "");
  exit(1);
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
  if (options.check) {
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

unsigned barrier(bool vote, int line) {
  require_kernel(OKSIM_CALLER);
  Thread& self = *running;
  Block& b = *block;
  if (options.check) {
    races.settle();
    self.site = OKSIM_CALLER;
    self.history.wrote = false;
    // Lines, since a compiler may copy one call to two addresses.
    if (b.at_barrier.empty()) b.barrier_line = line;
    if (b.barrier_line != line) tell_of_other_barrier(self.site);
  }
  b.votes += vote;
  b.at_barrier.push_back(&self);
  if (b.at_barrier.size() == b.live) open_barrier();
  pass_on(self);
  return b.last_votes;
}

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
  if (options.check) races.pass_warp_operation(warp, member.mask, lanes);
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

inline void retire(Thread& self, Block& b) {
  if (options.check) {
    races.settle();
    launch.idle_polls = 0;
    if (self.history.reached_end && !b.skipper.wrote)
      b.skipper = {int(self.id), self.history.wrote};
  }
  Warp& warp = b.warps[self.id / 32];
  warp.live &= ~(1u << self.lane());
  --b.live;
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
      self.copies.clear();
      launch.call.thread(launch.call.parameters);
      retire(self, b);
    }
    idle_fibers.push_back(&self);
    pass_on(self);
  }
}

}  // namespace oksim
