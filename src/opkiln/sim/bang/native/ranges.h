// A set of addresses. BANG C touches memory in long runs, so runs are what is remembered.
#pragma once
#include <algorithm>

#include "basics.h"

namespace oksim {

class Ranges {
 public:
  void clear() { ends_.clear(); }

  // Calls visit(begin, end) for each part of the range that is in the set.
  template <class Visit>
  void for_each(uintptr_t begin, uintptr_t end, Visit visit) const {
    for (auto run = first_past(begin); run != ends_.end() && run->first < end; ++run)
      visit(std::max(run->first, begin), std::min(run->second, end));
  }

  size_t count(uintptr_t begin, uintptr_t end) const {
    size_t total = 0;
    for_each(begin, end, [&](uintptr_t from, uintptr_t to) { total += to - from; });
    return total;
  }

  bool covers(uintptr_t begin, uintptr_t end) const {
    auto run = first_past(begin);
    return run != ends_.end() && run->first <= begin && run->second >= end;
  }

  bool touches(uintptr_t begin, uintptr_t end) const {
    auto run = first_past(begin);
    return run != ends_.end() && run->first < end;
  }

  void add(uintptr_t begin, uintptr_t end) {
    if (begin >= end) return;
    auto next = ends_.upper_bound(begin);
    bool extends = next != ends_.begin() && std::prev(next)->second >= begin;
    auto run = extends ? std::prev(next) : ends_.emplace_hint(next, begin, end);
    for (; next != ends_.end() && next->first <= end; next = ends_.erase(next))
      end = std::max(end, next->second);
    run->second = std::max(run->second, end);
  }

  void remove(uintptr_t begin, uintptr_t end) {
    for (auto run = first_past(begin); run != ends_.end() && run->first < end;) {
      auto [from, to] = *run;
      run = ends_.erase(run);
      if (from < begin) ends_[from] = begin;
      if (to > end) ends_[end] = to;
    }
  }

 private:
  using Map = std::map<uintptr_t, uintptr_t>;  // begin -> end; no two runs touch

  Map::const_iterator first_past(uintptr_t address) const {
    auto run = ends_.upper_bound(address);
    return run != ends_.begin() && std::prev(run)->second > address ? std::prev(run) : run;
  }

  Map ends_;
};

}  // namespace oksim
