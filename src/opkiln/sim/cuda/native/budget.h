// A limit on the work of one call of a library. Work is counted and never timed, so whether a call
// runs to its end does not depend on the machine.
#pragma once
#include <unistd.h>

#include "state.h"

namespace oksim {

inline u64 checked_words = 0, checked_switches = 0;  // in all launches so far

struct Budget {
  static constexpr u64 kMostChecked = 1 << 27, kMostSkippedLaunches = 1 << 16;
  bool is_set = false;
  bool may_sample = false;  // No block waits for another, so some can run without the rest.
  u64 left = 0;
  u64 last_word = -1;  // A launch is stopped when `checked_words` passes this.
  u64 launches = 0, skipped_launches = 0;
  bool is_spent = false, is_stopping = false;

  // Returns false for a launch that is not to run, which is any after the budget is spent.
  bool admits_launch() {
    ++launches;
    if (!is_spent) return true;
    if (!skipped_launches++) spend("stopped");
    if (skipped_launches > kMostSkippedLaunches) _exit(0);
    return false;
  }

  // What sampled blocks write is final only if theirs is the only launch.
  void sample_launch() { spend(launches == 1 ? "sampled" : "stopped"); }

  void stop_launch() {
    cudaError_t none = cudaSuccess;
    is_stopping = launch_failure.compare_exchange_strong(none, cudaErrorLaunchTimeout);
    spend("stopped");
  }

  // Host code must not act on results that were never computed.
  void before_download() const {
    if (is_spent) _exit(0);
  }

 private:
  void spend(const char* outcome) {
    is_spent = true;
    report.write(format(R"({"record": "budget", "frames": [0], "outcome": "%s"})", outcome));
  }
};

inline Budget budget;

// With no `work`, there is no limit.
OKSIM_EXPORT void oksim_set_budget(u64 work, bool may_sample) {
  budget = {};
  if (work) budget = {true, may_sample, work, checked_words + Budget::kMostChecked};
}

}  // namespace oksim
