// Registers, warp instructions, barriers and the end of a thread.
#pragma once
#include <chrono>

#include "../barriers.h"
#include "../ordering.h"
#include "form.h"

namespace oksim::ptx {

Register& declare(const char* name) {
  require_kernel(OKSIM_CALLER);
  running->history.has_leftovers = true;
  return running->registers[name];
}

Register& named(const char* name) {
  require_kernel(OKSIM_CALLER);
  auto found = running->registers.find(name);
  if (found == running->registers.end())
    fail_unsupported(OKSIM_CALLER,
                     format("the PTX name %s, which the simulator does not know", name),
                     "declare it with .reg, or pass it as an operand of the asm");
  return found->second;
}

inline u64 nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Register special(const char* name) {
  require_kernel(OKSIM_CALLER);
  const Form& f = form_of(name);
  auto along = [&](uint3 v) { return f.has("x"_w) ? v.x : f.has("y"_w) ? v.y : v.z; };
  const u32 lane = running->lane();
  switch (f.opcode()) {
    case "tid"_w:
      return along(builtin::threadIdx);
    case "ntid"_w:
      return along(builtin::blockDim);
    case "ctaid"_w:
      return along(builtin::blockIdx);
    case "nctaid"_w:
      return along(builtin::gridDim);
    case "clusterid"_w:
      return along(builtin::blockIdx) / along(launch.cluster);
    case "nclusterid"_w:
      return along(builtin::gridDim) / along(launch.cluster);
    case "cluster_ctaid"_w:
      return along(builtin::blockIdx) % along(launch.cluster);
    case "cluster_nctaid"_w:
      return along(launch.cluster);
    case "cluster_ctarank"_w:
      return block->rank;
    case "cluster_nctarank"_w:
      return launch.cluster_size();
    case "is_explicit_cluster"_w:
      return launch.has_clusters;
    case "laneid"_w:
      return lane;
    case "lanemask_eq"_w:
      return 1u << lane;
    case "lanemask_lt"_w:
      return low_bits(lane);
    case "lanemask_le"_w:
      return low_bits(lane + 1);
    case "lanemask_gt"_w:
      return u32(~low_bits(lane + 1));
    case "lanemask_ge"_w:
      return u32(~low_bits(lane));
    case "warpid"_w:
      return running->id / 32;
    case "nwarpid"_w:
      return launch.card->threads_per_processor / 32;
    case "smid"_w:
      return block->id % launch.card->processors;
    case "nsmid"_w:
      return launch.card->processors;
    case "dynamic_smem_size"_w:
      return launch.dynamic_shared;
    case "total_smem_size"_w:
      return launch.dynamic_shared + launch.static_shared;
    case "reserved_smem_offset_1"_w:
      return block->rank << kRankShift;
    // The driver passes a cooperative launch's barrier in these two.
    case "envreg1"_w:
      return uintptr_t(launch.grid_barrier) >> 32;
    case "envreg2"_w:
      return u32(uintptr_t(launch.grid_barrier));
    case "clock"_w:
    case "clock64"_w:
      return nanoseconds() / 1000 * launch.card->clock_mhz;
    case "globaltimer_hi"_w:
      return nanoseconds() >> 32;
    default:
      return nanoseconds();
  }
}

// `bounds` holds the last lane of a segment and, 8 bits above, the bits that tell segments apart.
Register shfl(Mnemonic mnemonic, Register value, Register argument, Register bounds,
              Register mask) {
  require_kernel(OKSIM_CALLER);
  const int lane = running->lane(), step = argument & 31, segment = bounds >> 8 & 31;
  const int last = (lane & segment) | (bounds & 31 & ~segment);
  const Word mode = form_of(mnemonic).which({"up"_w, "down"_w, "bfly"_w});
  const int source = mode == "up"_w     ? lane - step
                     : mode == "down"_w ? lane + step
                     : mode == "bfly"_w ? lane ^ step
                                        : (lane & segment) | (step & ~segment);
  const bool is_valid = mode == "up"_w ? source >= last : source <= last;
  return exchange(mask, u32(value), is_valid ? source : lane, OKSIM_CALLER, shuffle_lanes) |
         u64(is_valid) << 32;
}

// A lane's vote is its bit in the lower half, and its presence its bit in the upper half.
inline u64 votes_and_voters(u32 mask, bool vote, uintptr_t site) {
  require_kernel(site);
  return exchange(mask, (1ull << 32 | vote) << running->lane(), u32(Reduction::kOr), site,
                  fold_lanes);
}

Register vote(Mnemonic mnemonic, Register predicate, Register mask) {
  const u64 both = votes_and_voters(mask, predicate, OKSIM_CALLER);
  const bool any = u32(both), all = u32(both) == both >> 32;
  switch (form_of(mnemonic).which({"all"_w, "any"_w, "uni"_w})) {
    case "all"_w:
      return all;
    case "any"_w:
      return any;
    case "uni"_w:
      return all || !any;
    default:
      return u32(both);
  }
}

Register match(Mnemonic mnemonic, Register value, Register mask) {
  const Form& f = form_of(mnemonic);
  u64 same = exchange(mask, f.type().extended(value), 0, OKSIM_CALLER, match_lanes);
  if (f.has("any"_w)) return same;
  return same == votes_and_voters(mask, false, OKSIM_CALLER) >> 32 ? 1ull << 32 | u32(mask) : 0;
}

Register redux(Mnemonic mnemonic, Register value, Register mask) {
  const Form& f = form_of(mnemonic);
  const Reduction how = f.has("add"_w)   ? Reduction::kAdd
                        : f.has("min"_w) ? Reduction::kMin
                        : f.has("max"_w) ? Reduction::kMax
                        : f.has("and"_w) ? Reduction::kAnd
                        : f.has("or"_w)  ? Reduction::kOr
                                         : Reduction::kXor;
  return exchange(mask, f.type().extended(value), u32(how), OKSIM_CALLER, fold_lanes);
}

Register activemask(Mnemonic) { return lanes_at(OKSIM_CALLER); }

Register elect(Mnemonic, Register mask) {
  u32 leader = __builtin_ctz(votes_and_voters(mask, false, OKSIM_CALLER) >> 32);
  return leader | u64(leader == running->lane()) << 32;
}

void bar_warp(Mnemonic, Register mask) {
  join_warp(mask, nothing_to_combine, nullptr, OKSIM_CALLER);
}

// Returns how many threads voted.
inline u32 meet(u32 number, u32 threads, bool waits, bool vote, uintptr_t site) {
  require_kernel(site);
  if (number >= kNamedBarriers || threads % 32 || (!threads && !waits))
    fail_illegal(site, format("uses named barrier %u for %u threads", number, threads),
                 "there are 16 barriers, and the threads are counted in whole warps");
  return threads ? named_barrier(number, threads, waits, vote, site) : block_barrier(vote, 0, site);
}

void bar(Mnemonic mnemonic, Register barrier, Register threads) {
  meet(barrier, threads, !form_of(mnemonic).has("arrive"_w), false, OKSIM_CALLER);
}

Register bar_red(Mnemonic mnemonic, Register barrier, Register threads, Register predicate) {
  const Form& f = form_of(mnemonic);
  u32 votes = meet(barrier, threads, true, bool(predicate) != f.has("and"_w), OKSIM_CALLER);
  return f.has("popc"_w) ? votes : (votes != 0) != f.has("and"_w);
}

Register bar_red(Mnemonic mnemonic, Register barrier, Register predicate) {
  return bar_red(mnemonic, barrier, 0, predicate);
}

void barrier_cluster(Mnemonic mnemonic) {
  const Form& f = form_of(mnemonic);
  require_kernel(OKSIM_CALLER);
  f.has("wait"_w) ? wait_for_cluster(OKSIM_CALLER) : arrive_at_cluster(!f.has("relaxed"_w));
}

void nanosleep(Mnemonic, Register) { sleep(); }

void exit(Mnemonic) {
  require_kernel(OKSIM_CALLER);
  exit_thread();
}

void trap(Mnemonic) {
  require_kernel(OKSIM_CALLER);
  fail({"crash", kError, OKSIM_CALLER}, "calls __trap()", "", cudaErrorLaunchFailure);
}

}  // namespace oksim::ptx
