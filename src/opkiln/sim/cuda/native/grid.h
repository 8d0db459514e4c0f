// How the blocks of a launch take turns.
//
// A plain run finishes one block before it starts the next. Checking keeps several resident and
// picks among them in a seeded order. In both, more are started when the resident ones only spin.
#pragma once
#include "checker.h"

namespace oksim {

class Grid {
 public:
  explicit Grid(size_t most_resident) : most_resident_(most_resident), random_(options.seed) {}

  void run() {
    const size_t usual = std::min<size_t>(options.check ? 4 : 1, most_resident_);
    size_t window = usual, turn = 0, stalls = 0;
    while (launch.failure == cudaSuccess) {
      while (resident_.size() < window && next_ < total_) admit();
      if (resident_.empty()) break;
      size_t chosen = (options.check ? next_random() : turn) % resident_.size();
      Block& b = *resident_[chosen];
      take_turn(b);
      if (launch.failure != cudaSuccess) break;

      if (b.live == 0) {
        spare_.push_back(std::move(resident_[chosen]));
        resident_.erase(resident_.begin() + chosen);
        loaded_ = nullptr;
        window = usual;
        stalls = 0;
      } else if (b.later.empty()) {
        fail_waiting(b);
      } else if (b.spins) {
        ++turn;
        if (++stalls > 8 * resident_.size())
          window = std::min(2 * resident_.size(), most_resident_), stalls = 0;
        bool all_started = next_ == total_ || resident_.size() == most_resident_;
        if (options.check && all_started && launch.idle_polls > kMostIdlePolls) fail_spinning(b);
      }
    }
  }

 private:
  static constexpr u64 kMostIdlePolls = 5'000'000;
  const size_t most_resident_;
  const u64 total_ = u64(builtin::gridDim.x) * builtin::gridDim.y * builtin::gridDim.z;
  u64 next_ = 0, random_;
  std::vector<std::unique_ptr<Block>> resident_, spare_;
  Block* loaded_ = nullptr;  // whose shared memory is in place

  u64 next_random() {
    return (random_ = random_ * 6364136223846793005 + 1442695040888963407) >> 33;
  }

  void admit() {
    if (spare_.empty()) spare_.push_back(std::make_unique<Block>());
    resident_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    Block& b = *resident_.back();
    b.id = next_;
    b.index = unflatten(next_++, builtin::gridDim);
    b.started = 0;
    b.live = launch.threads;
    b.skipper = {-1, false};
    for (u32 first = 0; first < launch.threads; first += 32)
      b.warps[first / 32].live = kWholeWarp >> (32 - std::min(launch.threads - first, 32u));
    b.shared.resize(launch.shared.size());
    if (!options.check) return;
    races.begin_block(b);
    for (u32 variable : launch.shared_used)
      if (u8* written = b.shared[variable].shadow.written.get())
        memset(written, 0, launch.shared[variable].words());
  }

  // Shared variables have one address each, so their contents are swapped with the block.
  void load_shared(Block& b) {
    for (u32 variable : launch.shared_used) {
      const Region& region = launch.shared[variable];
      char* start = reinterpret_cast<char*>(region.start);
      if (loaded_) loaded_->shared[variable].contents.assign(start, start + region.size);
      if (auto& saved = b.shared[variable].contents; b.started)
        std::copy(saved.begin(), saved.end(), start);
      if (options.check) attach_shadow(b, variable);
    }
    loaded_ = &b;
  }

  void take_turn(Block& b) {
    if (loaded_ != &b) load_shared(b);
    block = &b;
    builtin::blockIdx = b.index;
    b.spins = false;
    b.ready.assign(b.later.rbegin(), b.later.rend());
    b.later.clear();
    pass_on(scheduler);
    running = nullptr;
    running_stack = 0;
    if (options.count) counters.end_turn();
  }

  void fail_deadlock(const Block& b, const Thread& thread, const std::string& what,
                     const char* hint) {
    report.add({"barrier", kError, thread.site},
               launch.call.name + (": deadlock: " + thread_name(thread.id, b.id)) + what, hint);
    launch.failure = cudaErrorLaunchTimeout;
  }

  // A barrier alone always opens, so some warp operation is stuck.
  void fail_waiting(const Block& b) {
    const Warp& warp =
        *std::find_if(b.warps, std::end(b.warps), [](const Warp& w) { return w.arrived; });
    const Thread& thread = *warp.lanes[__builtin_ctz(warp.arrived)];
    fail_deadlock(
        b, thread,
        format(
            " waits in a warp operation with mask 0x%08x, and some of those lanes wait elsewhere",
            thread.mask),
        "every lane in the mask must make the same call with the same mask");
  }

  void fail_spinning(const Block& b) {
    const Thread& thread = *b.later[0];
    fail_deadlock(
        b, thread,
        format(" spins on address 0x%zx, which no running thread changes", thread.history.polled),
        next_ < total_ ? "it may be waiting for a block that cannot start until this one ends"
                       : "check that the flag is set or the lock is released on every path");
  }
};

}  // namespace oksim
