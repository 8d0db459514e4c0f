// How the blocks that one worker has been dealt take turns.
//
// A plain run finishes one cluster before it starts the next. Checking keeps several resident and
// picks among them in a seeded order. In both, more are started when the resident ones only spin.
#pragma once
#include "checker.h"
#include "dealer.h"

namespace oksim {

class Grid {
 public:
  // `is_first` says that this is the launching thread, which alone runs checked blocks.
  Grid(Dealer& dealer, size_t most_resident, bool is_first)
      : dealer_(dealer),
        most_resident_(most_resident),
        is_first_(is_first),
        random_{options.seed} {}

  void run() {
    prepare_worker();
    size_t window = 0, turn = 0, stalls = 0;
    while (launch_failure == cudaSuccess) {
      bool is_seeded = is_first_ && dealer_.checks_all();
      window = std::min(std::max<size_t>(window, is_seeded ? 4 : 1), most_resident_);
      while (resident_.size() < window && admit()) continue;
      if (resident_.empty()) break;
      size_t chosen = (is_seeded ? random_.next() : turn) % resident_.size();
      Cluster& cluster = *resident_[chosen];
      Block* b = next_to_run(cluster);
      if (!b) {
        wake_or_fail(cluster);
        ++turn;
        continue;
      }
      take_turn(*b);

      if (cluster.live == 0) {
        spare_.push_back(std::move(resident_[chosen]));
        resident_.erase(resident_.begin() + chosen);
        loaded_ = nullptr;
        window = stalls = 0;
      } else if (b->spins && launch_failure == cudaSuccess) {
        ++turn;
        if (++stalls > 8 * resident_.size()) window = 2 * resident_.size(), stalls = 0;
        bool all_started = dealer_.is_empty() || resident_.size() == most_resident_;
        if (is_seeded && all_started && worker->idle_polls > kMostIdlePolls && !b->later.empty())
          fail_spinning(*b);
      }
    }
    if (launch_failure != cudaSuccess) worker->idle_fibers.clear(), worker->fibers.clear();
  }

 private:
  static constexpr u64 kMostIdlePolls = 5'000'000;
  static constexpr u32 kMostFruitlessWakings = 200;
  Dealer& dealer_;
  const size_t most_resident_;
  const bool is_first_;
  Random random_;
  std::vector<std::unique_ptr<Cluster>> resident_, spare_;
  Block* loaded_ = nullptr;  // whose shared memory is in place
  bool swaps_all_ = false;

  static void prepare_worker() {
    // A suspended fiber remembers where the thread_local variables of its host thread were.
    if (!pthread_equal(worker->owner, pthread_self()))
      for (Thread* fiber : worker->idle_fibers) fiber->start_at(run_threads);
    worker->owner = pthread_self();
    worker->idle_polls = 0;
    describe_shared_memory();
  }

  bool admit() {
    if (counters.has_seen_enough()) return false;
    std::optional<Dealer::Hand> hand = dealer_.deal(is_first_);
    if (!hand) return false;
    if (spare_.empty()) spare_.push_back(std::make_unique<Cluster>(launch.cluster_size()));
    Cluster& cluster = *resident_.emplace_back(std::move(spare_.back()));
    spare_.pop_back();
    cluster.live = launch.threads * cluster.blocks.size();
    cluster.is_checked = hand->is_checked;
    cluster.has_clocks = false;
    cluster.fruitless_wakings = 0;
    if (launch.has_clusters) cluster.barrier = {};
    if (!cluster.is_checked && !std::exchange(swaps_all_, true))
      for (u32 variable = 0; variable < worker->shared.size(); ++variable) start_using(variable);

    const dim3 grid = builtin::gridDim, size = launch.cluster;
    uint3 corner = unflatten(hand->cluster, {grid.x / size.x, grid.y / size.y, grid.z / size.z});
    for (u32 rank = 0; rank < cluster.blocks.size(); ++rank) {
      Block& b = cluster.blocks[rank];
      uint3 within = rank ? unflatten(rank, size) : uint3{};
      b.index = {corner.x * size.x + within.x, corner.y * size.y + within.y,
                 corner.z * size.z + within.z};
      b.id = b.index.x + grid.x * (b.index.y + grid.y * b.index.z);
      b.rank = rank;
      b.cluster = &cluster;
      b.is_counted = cluster.is_checked && options.count && counters.takes(b.id);
      b.misses = 0;
      reset(b);
    }
    return true;
  }

  static void reset(Block& b) {
    b.started = 0;
    b.live = launch.threads;
    b.skipper = {-1, false};
    for (u32 first = 0; first < launch.threads; first += 32)
      b.warps[first / 32].live = kWholeWarp >> (32 - std::min(launch.threads - first, 32u));
    b.shared.resize(worker->shared.size());
    b.named_barriers.clear();
    if (!b.cluster->is_checked) return;
    races.begin_block(b);
    for (u32 variable : worker->shared_used)
      if (u8* written = b.shared[variable].shadow.written.get())
        memset(written, 0, worker->shared[variable].words());
  }

  Block* next_to_run(Cluster& cluster) {
    size_t size = cluster.blocks.size();
    size_t first = size == 1 ? 0 : cluster.is_checked ? random_.next() : cluster.turns++;
    for (size_t i = 0; i < size; ++i) {
      Block& b = cluster.blocks[(first + i) % size];
      if (!b.started || !b.later.empty()) return &b;
    }
    return nullptr;
  }

  void take_turn(Block& b) {
    if (loaded_ != &b) swap_shared_memory(std::exchange(loaded_, &b), b);
    block = &b;
    checking = b.cluster->is_checked;
    counting = b.is_counted;
    builtin::blockIdx = b.index;
    b.spins = false;
    b.ready.assign(b.later.rbegin(), b.later.rend());
    b.later.clear();
    pass_on(worker->scheduler);
    running = nullptr;
    running_stack = 0;
    if (counting) counters.end_turn();
    checking = counting = false;
  }

  // No thread of the cluster can run. Those in a try_wait may still give up and do something else.
  static void wake_or_fail(Cluster& cluster) {
    auto gives_up = [](const Sleeper& sleeper) { return sleeper.may_give_up; };
    if (++cluster.fruitless_wakings < kMostFruitlessWakings && wake(cluster, gives_up)) return;
    if (!cluster.sleepers.empty()) {
      const Sleeper& sleeper = likeliest_cause(cluster.sleepers);
      return fail_deadlock(*sleeper.block, *sleeper.thread, sleeper.describe(sleeper),
                           "check the number of arrivals, the bytes expected, and the parity");
    }
    // __syncthreads alone always opens, so some warp operation is stuck.
    for (const Block& b : cluster.blocks) {
      for (const Warp& warp : b.warps) {
        if (!warp.arrived) continue;
        const Thread& thread = *warp.lanes[__builtin_ctz(warp.arrived)];
        return fail_deadlock(b, thread,
                             format(" waits in a warp operation with mask 0x%08x, and some of "
                                    "those lanes wait elsewhere",
                                    thread.mask),
                             "every lane in the mask must make the same call with the same mask");
      }
    }
  }

  // The others most likely wait for the thread that has slept longest at an mbarrier.
  static const Sleeper& likeliest_cause(const std::vector<Sleeper>& sleepers) {
    for (const Sleeper& sleeper : sleepers)
      if (sleeper.may_give_up) return sleeper;
    return sleepers[0];
  }

  static void fail_deadlock(const Block& b, const Thread& thread, const std::string& what,
                            const char* hint) {
    fail_launch({"barrier", kError, thread.site},
                launch.call.name + (": deadlock: " + thread_name(thread.id, b.id)) + what, hint,
                cudaErrorLaunchTimeout);
  }

  void fail_spinning(const Block& b) {
    const Thread& thread = *b.later[0];
    fail_deadlock(
        b, thread,
        format(" spins on address 0x%zx, which no running thread changes", thread.history.polled),
        dealer_.is_empty() ? "check that the flag is set or the lock is released on every path"
                           : "it may be waiting for a block that cannot start until this one ends");
  }
};

}  // namespace oksim
