// Deals a launch's clusters to the workers, in order, and decides which of them are checked.
//
// Checking costs time and memory in proportion to the accesses. So once a kernel has made very many
// with one configuration, only a seeded sample of its remaining blocks is checked.
#pragma once
#include <chrono>
#include <optional>
#include <set>

#include "budget.h"
#include "helpers.h"
#include "progress.h"

namespace oksim {

struct Random {
  u64 state;
  u64 next() { return (state = state * 6364136223846793005 + 1442695040888963407) >> 33; }
};

class Dealer {
 public:
  struct Hand {
    u64 cluster;
    bool is_checked;
  };

  // `help` is what a helper does. `spent` counts the words checked in launches like this one.
  Dealer(std::function<void()> help, u64& spent) : help_(std::move(help)), spent_(spent) {}

  ~Dealer() {
    if (is_parallel) Helpers::get().finish();
    is_parallel = false;
    spent_ += checked_words - words_before_;
    budget.left -= std::min(budget.left, work_so_far());
  }

  bool checks_all() const { return options.check && sample_.empty(); }
  bool is_empty() const { return next_ >= total_ && dealt_of_sample_ == sample_.size(); }

  std::optional<Hand> deal(bool to_first_worker) {
    if (to_first_worker) {
      progress.show(launch.call.name, std::min<u64>(next_, total_), total_);
      if (checks_all() && should_sample()) choose_sample(), afford_the_rest();
      if (checks_all()) return next_ < total_ ? std::optional<Hand>({next_++, true}) : std::nullopt;
      if (!is_parallel && should_call_helpers()) is_parallel = true, Helpers::get().start(help_);
    }
    while (true) {
      if (to_first_worker && dealt_of_sample_ < sample_.size() &&
          sample_[dealt_of_sample_] <= next_)
        return Hand{sample_[dealt_of_sample_++], true};
      u64 cluster = next_++;
      if (cluster >= total_ && (!to_first_worker || is_empty())) return std::nullopt;
      if (cluster < total_ && !std::binary_search(sample_.begin(), sample_.end(), cluster))
        return Hand{cluster, false};
    }
  }

 private:
  static constexpr u64 kMostWords = 1 << 26, kFewestChecked = 4, kLargestSample = 256;
  static constexpr u64 kMostWordsOnBudget = 1 << 21, kWordsInASwitch = 4;
  static constexpr u64 kThreadsWorthHelp = 1 << 15;
  static constexpr std::chrono::microseconds kTimeWorthHelp{500};
  const std::function<void()> help_;
  u64& spent_;
  const u64 words_before_ = checked_words, switches_before_ = checked_switches,
            total_ = volume(builtin::gridDim) / launch.cluster_size();
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::atomic<u64> next_{0};
  std::vector<u64> sample_;
  size_t dealt_of_sample_ = 0;

  bool should_call_helpers() const {
    return next_ + 1 < total_ && (volume(builtin::gridDim) * launch.threads >= kThreadsWorthHelp ||
                                  std::chrono::steady_clock::now() - started_ > kTimeWorthHelp);
  }

  u64 sample_size() const { return std::min<u64>(next_, kLargestSample); }

  bool should_sample() const {
    u64 most = budget.is_set ? kMostWordsOnBudget : kMostWords;
    return (options.samples || budget.is_set) && spent_ + checked_words - words_before_ > most &&
           next_ >= kFewestChecked && total_ - next_ > 2 * sample_size();
  }

  u64 work_so_far() const {
    return checked_words - words_before_ + kWordsInASwitch * (checked_switches - switches_before_);
  }

  // Leaves out the unchecked blocks if they would cost too much, to judge by those that have ended.
  void afford_the_rest() {
    if (!budget.is_set) return;
    u64 each = work_so_far() / (next_ - kFewestChecked + 1) + launch.threads;
    if (total_ - next_ <= budget.left / each) return void(budget.left -= each * (total_ - next_));
    budget.may_sample && !launch.grid_barrier ? budget.sample_launch() : budget.stop_launch();
    next_ = total_;
  }

  void choose_sample() {
    Random random{options.seed + spent_};
    std::set<u64> chosen{total_ - 1};  // The last block is where an index most often overruns.
    while (chosen.size() < sample_size())
      chosen.insert(next_ + (random.next() << 31 | random.next()) % (total_ - next_));
    sample_.assign(chosen.begin(), chosen.end());
    // The other blocks write unseen, so from here on every byte counts as written.
    for (auto& [start, region] : memory.regions) region.written = nullptr;
    u64 size = launch.cluster_size();
    report.write(format(R"({"record": "sample", "frames": [0], "kernel": %s, "blocks": %llu, )"
                        R"("checked_blocks": %llu})",
                        quoted(launch.call.name).c_str(), total_ * size,
                        (next_ + sample_.size()) * size));
  }
};

}  // namespace oksim
