// Memory traffic by site: requests, bytes, sectors and bank conflicts.
//
// Threads run one after another, so a warp's requests have to be rebuilt: the nth time that each
// lane executes a site within a turn counts as one request. That is exact for convergent code and
// an estimate inside divergent loops.
#pragma once
#include "sites.h"

namespace oksim {

class Counters {
 public:
  // Whether the running thread is so far ahead of its warp that it should give way, to save memory.
  bool is_crowded() {
    if (crowded_ != running) return false;
    crowded_ = nullptr;
    return true;
  }

  void add(u32 site, const Region& region, uintptr_t address, size_t size) {
    bool shared = region.space == Space::kShared;
    Stream& stream = streams_[{site, shared, running->id / 32}];
    u32 nth = stream.executions[running->lane()]++;
    if (nth == stream.requests.size()) stream.requests.emplace_back();
    Request& request = stream.requests[nth];
    request.lanes |= 1u << running->lane();
    request.addresses[running->lane()] = shared ? address - region.start : address;
    request.size = size;
    if (nth >= 1023) crowded_ = running;
  }

  void end_turn() {
    for (auto& [key, stream] : streams_) {
      const Site& site = sites.slots[std::get<0>(key)];
      bool shared = std::get<1>(key);
      for (const Request& request : stream.requests) {
        size_t width = width_of(request);
        Totals& totals =
            totals_[{site.address, site.writes, site.access >= Access::kAtomic, shared, width}];
        totals.kernel = launch.call.name;
        for (size_t offset = 0; offset < request.size; offset += width) {
          totals.requests += 1;
          totals.bytes += __builtin_popcount(request.lanes) * width;
          if (shared) totals.conflicts += conflicts(request, offset, width);
          if (!shared) totals.sectors += distinct(request, request.lanes, offset, 32).size();
        }
      }
    }
    streams_.clear();
    crowded_ = nullptr;
  }

  void write() {
    for (auto& [key, totals] : totals_) {
      auto [address, writes, atomic, shared, width] = key;
      report.write(format(
          R"({"frames": [%llu], "kernel": %s, "space": "%s", "access": "%s", "width": %zu, )"
          R"("requests": %llu, "bytes": %llu, "sectors": %llu, "bank_conflicts": %llu})",
          report.offset(address), quoted(totals.kernel).c_str(), shared ? "shared" : "global",
          atomic   ? "atomic"
          : writes ? "store"
                   : "load",
          width, totals.requests, totals.bytes, totals.sectors, totals.conflicts));
    }
    totals_.clear();
  }

 private:
  struct Request {
    u32 lanes = 0;
    size_t size = 0;
    uintptr_t addresses[32];
  };
  struct Stream {
    u32 executions[32] = {};
    std::vector<Request> requests;
  };
  struct Totals {
    const char* kernel;
    u64 requests, bytes, sectors, conflicts;
  };

  std::map<std::tuple<u32, bool, u32>, Stream> streams_;
  std::map<std::tuple<uintptr_t, bool, bool, bool, size_t>, Totals> totals_;
  std::vector<uintptr_t> units_;
  Thread* crowded_ = nullptr;

  // A struct moves in the widest pieces, up to 16 bytes, that its size and addresses allow.
  static size_t width_of(const Request& request) {
    size_t bits = request.size | 16;
    for_each_lane(request.lanes, [&](u32 lane) { bits |= request.addresses[lane]; });
    return bits & -bits;
  }

  // The different `unit`-byte pieces of memory in which these lanes' accesses start.
  const std::vector<uintptr_t>& distinct(const Request& request, u32 lanes, size_t offset,
                                         size_t unit) {
    units_.clear();
    for_each_lane(lanes,
                  [&](u32 lane) { units_.push_back((request.addresses[lane] + offset) / unit); });
    std::sort(units_.begin(), units_.end());
    units_.erase(std::unique(units_.begin(), units_.end()), units_.end());
    return units_;
  }

  // The 32 banks serve 128 bytes a pass, so wide accesses go by half or quarter warps. Within a
  // pass, each further word that one bank has to serve costs a pass more.
  u64 conflicts(const Request& request, size_t offset, size_t width) {
    size_t unit = std::max<size_t>(width, 4), lanes_per_pass = 128 / unit;
    u64 extra = 0;
    for (size_t first = 0; first < 32; first += lanes_per_pass) {
      u32 lanes = request.lanes & ((1ull << lanes_per_pass) - 1) << first, depths[32] = {},
          deepest = 1;
      for (uintptr_t piece : distinct(request, lanes, offset, unit))
        deepest = std::max(deepest, ++depths[piece % lanes_per_pass]);
      extra += deepest - 1;
    }
    return extra;
  }
};

inline Counters counters;

}  // namespace oksim
