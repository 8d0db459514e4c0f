// Races between tasks, in GDRAM and SRAM.
//
// Barriers cut each core's run into phases, and a core knows up to which phase of each other core
// it comes after. Nothing orders two rounds, and so nothing orders two Block tasks.
#pragma once
#include "state.h"

namespace oksim {

struct Touch {
  uintptr_t site;
  u32 round, phase;
  int task;
  u8 index;
  bool memory_core, atomic, scalar;

  bool operator==(const Touch& other) const { return !memcmp(this, &other, sizeof other); }
  bool is_before_now() const { return round == launch.round && phase <= running->knows[index]; }
};

class Races {
 public:
  void clear() { runs_.clear(); }

  void visit(const Span& span, bool writes, bool atomic, bool scalar, uintptr_t site) {
    const Core& core = *running;
    const Touch touch{site,           launch.round,   core.knows[core.index],
                      core.task_id(), u8(core.index), core.is_memory_core(),
                      atomic,         scalar};
    span.for_each_run(
        [&](uintptr_t begin, uintptr_t end) { visit(begin, end, *span.region, touch, writes); });
  }

 private:
  struct Run {
    uintptr_t end;
    Touch write{};
    std::vector<Touch> reads;  // since that write
  };
  using Map = std::map<uintptr_t, Run>;

  // The first run from `address` on, after cutting any that straddles it.
  Map::iterator cut(uintptr_t address) {
    auto after = runs_.lower_bound(address);
    if (after == runs_.begin() || std::prev(after)->second.end <= address) return after;
    Run& whole = std::prev(after)->second;
    after = runs_.emplace_hint(after, address, whole);
    whole.end = address;
    return after;
  }

  void visit(uintptr_t begin, uintptr_t end, const Region& region, const Touch& touch,
             bool writes) {
    cut(end);
    for (auto run = cut(begin); begin < end; begin = run++->second.end) {
      if (run == runs_.end() || run->first > begin)
        run = runs_.emplace_hint(run, begin,
                                 Run{run == runs_.end() ? end : std::min(end, run->first)});
      Run& r = run->second;
      auto compare = [&](const Touch& past, bool wrote) {
        if (past.site && !past.is_before_now() && !(past.atomic && touch.atomic))
          tell_of(touch, writes, past, wrote, place(begin, r.end, region));
      };
      compare(r.write, true);
      if (writes) {
        for (const Touch& read : r.reads) compare(read, false);
        r.write = touch, r.reads.clear();
      } else {
        remember(r.reads, touch);
      }
      run = joined_with_previous(run);
    }
  }

  // A read of an earlier round races with every later write, so then no other is needed.
  static void remember(std::vector<Touch>& reads, const Touch& touch) {
    if (!reads.empty() && reads[0].round != touch.round) return;
    for (Touch& read : reads)
      if (read.index == touch.index) return void(read = touch);
    reads.push_back(touch);
  }

  Map::iterator joined_with_previous(Map::iterator run) {
    if (run == runs_.begin()) return run;
    Run &left = std::prev(run)->second, &right = run->second;
    if (left.end != run->first || !(left.write == right.write) || left.reads != right.reads)
      return run;
    left.end = right.end;
    return std::prev(runs_.erase(run));
  }

  static void tell_of(const Touch& now, bool writes, const Touch& past, bool wrote,
                      const std::string& where) {
    // The memory core runs the kernel's scalar code too. What its taskId is, is not documented.
    bool doubtful = (now.memory_core && now.scalar) || (past.memory_core && past.scalar);
    tell({"race", doubtful ? kWarning : kError, now.site, past.site},
         [&] {
      return format("%s %s that %s %s at {other}, and nothing orders the two",
                    writes ? "writes" : "reads", where.c_str(),
                    task_name(past.task, past.memory_core).c_str(), wrote ? "wrote" : "read");
    },
         doubtful ? "the memory core runs scalar code too; guard it with if (__is_ipu())"
         : past.round == now.round
             ? "put __sync_cluster() or __sync_all() between them, or give each task its own part"
             : "no barrier reaches these two tasks: give each its own part by taskId, use "
               "__bang_atomic_reduce_add, or launch a second kernel");
  }

  Map runs_;
};

inline Races gdram_races, sram_races[kWidestUnion];

}  // namespace oksim
