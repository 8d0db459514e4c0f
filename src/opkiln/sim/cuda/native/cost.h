// The cost model: what a launch did, turned into a time for one card. cost.py mirrors the structs,
// and builds this file by itself so that Python can ask what a fix would save.
#pragma once
#include <algorithm>
#include <cmath>

namespace oksim {

// Counts that add up over lines and blocks. An instruction or a request is one of a whole warp.
struct Effort {
  double float_instructions, double_instructions, other_instructions;
  double divergent_instructions;  // those that would go if like threads shared warps
  double tensor_products;         // multiply-adds, counted as if of 16-bit numbers
  double requests, lines, sectors, needed_sectors;  // in global memory; a line has 128 bytes
  double l2_reads, l2_writes, dram_sectors, dram_bytes_used;
  double partial_writes;        // sectors that a store fills only in part
  double l2_waits, dram_waits;  // loads that miss L1, and those that also miss L2
  double round_trips;           // misses that no earlier load can overlap
  double shared_requests, shared_passes, conflict_passes;  // the fewest passes, and those beyond
  double atomics;                                          // sectors that global atomics update
  double queued_atomics;   // updates of the busiest address in global memory
  double repeated_passes;  // over shared memory, by atomics that meet at one address
  double barriers;

  double* begin() { return &float_instructions; }
  double* end() { return &barriers + 1; }
  void add(Effort other, double factor = 1) {
    for (int i = 0; begin() + i < end(); ++i) begin()[i] += factor * other.begin()[i];
  }
};

struct Geometry {
  double blocks, warps;  // `warps` are those of a block
  double resident;       // blocks that fit one SM
  double imbalance;      // the work of a block's busiest warp, over that of its average one
};

// A card's rates, and then the constants that were fitted, in cycles unless named otherwise.
struct Rates {
  double processors, cycles_per_us, dram_bytes_per_us;
  double float_lanes, double_lanes, tensor_products;  // of one SM, in a cycle
  double launch_us, next_launch_us, dram_efficiency, block_start;
  double issue_float, issue_other, issue_access;
  double l1_request, l1_line, shared_pass, l2_read, l2_write, l2_partial_write, l2_atomic,
      queued_atomic;
  double wait_block, wait_barrier, wait_round_trip, wait_dram, wait_l2, wait_access;
  double wait_instruction, sharpness;
};

// The microseconds that each resource would need if it were the only limit, and all of them do.
struct Times {
  double dram, l2, l1, instructions, tensor_cores, atomics, block_starts, latency;
  double running;
};

inline Times estimate(const Effort& e, const Geometry& g, const Rates& r) {
  // The busiest SM ends last. Its share of the blocks turns a count of cycles into a time.
  const double blocks_each = std::ceil(g.blocks / r.processors);
  const double us = blocks_each / g.blocks / r.cycles_per_us;
  const double accesses = e.requests + e.shared_requests;
  const double arithmetic = r.issue_float * e.float_instructions * 32 / r.float_lanes +
                            e.double_instructions * 32 / r.double_lanes +
                            r.issue_other * e.other_instructions;
  Times t;
  t.dram = 32 * e.dram_sectors / (r.dram_efficiency * r.dram_bytes_per_us);
  t.l2 = us * (r.l2_read * e.l2_reads + r.l2_write * e.l2_writes +
               r.l2_partial_write * e.partial_writes + r.l2_atomic * e.atomics);
  t.l1 = us * (r.l1_request * accesses + r.l1_line * e.lines + r.shared_pass * e.shared_passes +
               e.conflict_passes + 2 * e.repeated_passes);
  t.instructions = us * (arithmetic + r.issue_access * accesses);
  t.tensor_cores = us * e.tensor_products / r.tensor_products;
  t.atomics = r.queued_atomic * e.queued_atomics / r.cycles_per_us;
  t.block_starts = r.block_start * blocks_each / r.cycles_per_us;

  // Resident blocks wait at the same time, so a launch takes one block's waits for each wave.
  const double waits = r.wait_round_trip * e.round_trips + r.wait_dram * e.dram_waits +
                       r.wait_l2 * e.l2_waits + r.wait_access * accesses +
                       r.wait_instruction * arithmetic;
  const double of_block =
      r.wait_block + (r.wait_barrier * e.barriers + g.imbalance * waits / g.warps) / g.blocks;
  t.latency = std::max(1.0, blocks_each / g.resident) * of_block / r.cycles_per_us;

  // Resources overlap, but not perfectly, so the time is a smooth maximum.
  double sum = 0;
  for (double each :
       {t.dram, t.l2, t.l1, t.instructions, t.tensor_cores, t.atomics, t.block_starts, t.latency})
    sum += std::pow(each, r.sharpness);
  t.running = std::pow(sum, 1 / r.sharpness);
  return t;
}

}  // namespace oksim
