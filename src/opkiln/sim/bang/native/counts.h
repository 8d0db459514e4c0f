// What each kernel and each line of it did, and how long the model says that it took.
#pragma once
#include "state.h"

namespace oksim {

struct LineCounts {
  u64 gdram_read, gdram_written, repeated, copies, copied, pieces, vector_calls, vector_elements;
  u64 scalar_gdram;
  double busy_ns;
};

// Launches of one kernel from one place, with one configuration.
struct LaunchCounts {
  u64 launches, gdram, least_gdram, nram;
  double ns, busy_ns, offered_ns;  // the cores' time at work, and what the slowest held them for
};

struct Counts {
  std::map<std::pair<const char*, uintptr_t>, LineCounts> lines;
  std::map<std::tuple<const char*, uintptr_t, u64, int>, LaunchCounts> launches;
  std::vector<decltype(launches)::iterator> in_order;
  // Of the running launch.
  Ranges touched, written;
  u64 gdram = 0, repeated = 0;

  LineCounts& line(uintptr_t site) { return lines[{launch.call.name, site}]; }

  // Bytes are repeated if this launch had them on the chip before, or had written them before.
  void add_gdram(const Span& span, bool writes, uintptr_t site) {
    LineCounts& counts = line(site);
    (writes ? counts.gdram_written : counts.gdram_read) += span.bytes();
    gdram += span.bytes();
    span.for_each_run([&](uintptr_t begin, uintptr_t end) {
      size_t again = (writes ? written : touched).count(begin, end);
      counts.repeated += again, repeated += again;
      touched.add(begin, end);
      if (writes) written.add(begin, end);
    });
  }

  void add_launch(u64 tasks, size_t nram, double ns, double busy_ns, double offered_ns) {
    auto [entry, is_new] =
        launches.try_emplace({launch.call.name, launch.site, tasks, launch.type});
    if (is_new) in_order.push_back(entry);
    LaunchCounts& c = entry->second;
    c.launches += 1, c.gdram += gdram, c.least_gdram += gdram - repeated;
    c.nram = std::max<u64>(c.nram, nram);
    c.ns += ns, c.busy_ns += busy_ns, c.offered_ns += offered_ns;
    touched.clear(), written.clear(), gdram = repeated = 0;
  }

  void write() {
    for (auto entry : in_order) {
      auto [name, site, tasks, type] = entry->first;
      const LaunchCounts& c = entry->second;
      report.write(format(
          R"({"record": "kernel", "frames": [%llu], "kernel": %s, "launches": %llu, "tasks": %llu, )"
          R"("union": %d, "nram_bytes": %llu, "gdram_bytes": %llu, "least_gdram_bytes": %llu, )"
          R"("balance": %llue-4, "estimated_us": %llue-3})",
          report.offset(site), quoted(name).c_str(), c.launches, tasks, type / kCoresPerCluster,
          c.nram, c.gdram, c.least_gdram, u64(1e4 * c.busy_ns / std::max(c.offered_ns, 1.0) + 0.5),
          u64(c.ns)));
    }
    for (auto& [key, c] : lines)
      report.write(format(
          R"({"record": "work", "frames": [%llu], "kernel": %s, "gdram_read": %llu, )"
          R"("gdram_written": %llu, "gdram_repeated": %llu, "copies": %llu, "copied_bytes": %llu, )"
          R"("pieces": %llu, "vector_calls": %llu, "vector_elements": %llu, )"
          R"("scalar_gdram_accesses": %llu, "estimated_busy_ns": %llu})",
          report.offset(key.second), quoted(key.first).c_str(), c.gdram_read, c.gdram_written,
          c.repeated, c.copies, c.copied, c.pieces, c.vector_calls, c.vector_elements,
          c.scalar_gdram, u64(c.busy_ns)));
    lines.clear(), launches.clear(), in_order.clear();
  }
};

inline Counts counts;

// A pipe starts on the work when it has finished what came before. The core goes on meanwhile.
inline void issue(Pipe pipe, double ns, uintptr_t site) {
  Backlog& backlog = running->pipes[pipe];
  backlog.free_at = std::max(backlog.free_at, running->now) + ns;
  counts.line(site).busy_ns += ns;
}

inline void catch_up_with(Pipe pipe) {
  double free_at = running->pipes[pipe].free_at;
  if (pipe == kIo && free_at) free_at += assumed::kIoLatencyNs;
  running->now = std::max(running->now, free_at);
}

}  // namespace oksim
