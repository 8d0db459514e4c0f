// Vector clocks, for the order that mbarriers, named barriers and cluster barriers make. Unlike
// __syncthreads, these order only some threads after some others.
#pragma once
#include <algorithm>

#include "basics.h"

namespace oksim {

// For each agent, the stamp before which all of its accesses are known. races.h numbers the agents.
struct Clock {
  std::vector<u32> times;

  u32 time(size_t agent) const { return agent < times.size() ? times[agent] : 0; }
  void raise(size_t agent, u32 time) {
    if (agent >= times.size()) times.resize(agent + 1);
    times[agent] = std::max(times[agent], time);
  }
  void raise(const Clock& other) {
    times.resize(std::max(times.size(), other.times.size()));
    for (size_t i = 0; i < other.times.size(); ++i) times[i] = std::max(times[i], other.times[i]);
  }
};

// Many threads know the same, so they share one clock that never changes. Null knows nothing.
using Knowledge = std::shared_ptr<const Clock>;

inline Knowledge joined(const Knowledge& old, const Knowledge& news) {
  if (!old || !news || old == news) return old ? old : news;
  // The threads that one barrier wakes mostly ask the same question.
  static Knowledge last_old, last_news, answer;
  if (old != last_old || news != last_news) {
    Clock both = *old;
    both.raise(*news);
    answer = both.times == news->times  ? news
             : both.times == old->times ? old
                                        : std::make_shared<Clock>(std::move(both));
    last_old = old, last_news = news;
  }
  return answer;
}

// What the threads that have arrived at a barrier know between them.
struct Gathering {
  Clock clock;
  Knowledge last[2];

  void absorb(const Knowledge& thread_knows, const Knowledge& block_knows) {
    if (thread_knows && thread_knows != last[0]) clock.raise(*(last[0] = thread_knows));
    if (block_knows && block_knows != last[1]) clock.raise(*(last[1] = block_knows));
  }
  Knowledge result() const { return std::make_shared<Clock>(clock); }
};

}  // namespace oksim
