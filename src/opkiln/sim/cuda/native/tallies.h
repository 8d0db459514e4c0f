// The counts of all launches so far, by kernel, configuration and place in the code.
#pragma once
#include "cost.h"
#include "requests.h"

namespace oksim {

// A place in a kernel: a basic block, or a memory instruction with one width.
struct Spot {
  uintptr_t address;
  bool writes, is_atomic, is_shared;
  size_t width;  // This is 0 where nothing is accessed lane by lane.

  auto fields() const { return std::tie(address, writes, is_atomic, is_shared, width); }
  bool operator<(const Spot& other) const { return fields() < other.fields(); }
};

struct Tally {
  u64 requests = 0, bytes = 0, sectors = 0, conflicts = 0;  // in the blocks that were counted
  Effort running{}, ended{};  // of this launch's counted blocks, and of whole earlier launches

  // The first of its worst requests. Addresses count from the start of `variable`.
  WarpRequest example;
  int waste = -1;
  std::string variable;
};

// The launches of one kernel with one configuration.
struct Series {
  std::string kernel, frames;
  size_t shared_bytes;
  Geometry geometry;  // Its imbalance is added up over the launches.
  u32 threads;
  u64 launches = 0, requests = 0;
  Effort effort{};
  std::map<Spot, Tally> tallies;

  Geometry mean_geometry() const {
    Geometry mean = geometry;
    mean.imbalance /= launches;
    return mean;
  }

  void write() const {
    if (!launches) return;
    const Geometry g = mean_geometry();
    report.write(format(
        R"({"record": "series", "frames": [%s], "kernel": %s, "launches": %llu, "threads": %u, )"
        R"("shared_bytes": %zu, "geometry": [%.0f, %g, %g, %g], )"
        R"("effort": [%s]})",
        frames.c_str(), quoted(kernel).c_str(), launches, threads, shared_bytes, g.blocks, g.warps,
        g.resident, g.imbalance, mean(effort).c_str()));
    for (const auto& [spot, tally] : tallies)
      report.write(format(R"({"record": "spot", "frames": [%llu], "kernel": %s, "effort": [%s]%s})",
                          report.offset(spot.address), quoted(kernel).c_str(),
                          mean(tally.ended).c_str(), traffic(spot, tally).c_str()));
  }

 private:
  std::string mean(Effort sums) const {
    std::string listed;
    for (double sum : sums) listed += format(", %.9g", sum / launches);
    return listed.substr(2);
  }

  static std::string traffic(const Spot& spot, const Tally& tally) {
    if (!spot.width) return "";
    std::string lanes;
    for (u32 lane = 0; lane < 32; ++lane)
      lanes += tally.example.lanes >> lane & 1 ? format(", %zu", tally.example.addresses[lane])
                                               : ", null";
    return format(R"(, "space": "%s", "access": "%s", "width": %zu, "requests": %llu, )"
                  R"("bytes": %llu, "sectors": %llu, "bank_conflicts": %llu, "variable": %s, )"
                  R"("lanes": [%s])",
                  spot.is_shared ? "shared" : "global",
                  spot.is_atomic ? "atomic"
                  : spot.writes  ? "store"
                                 : "load",
                  spot.width, tally.requests, tally.bytes, tally.sectors, tally.conflicts,
                  quoted(tally.variable).c_str(), lanes.c_str() + 2);
  }
};

}  // namespace oksim
