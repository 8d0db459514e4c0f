// Loops on PyTorch's own OpenMP threads.
//
// The runtime is reached through pointers, so the compiler needs no OpenMP support, and there is
// never a second pool to fight with PyTorch's for the cores.
#pragma once
#include "numeric.h"

namespace ok {

struct ThreadPool {
  void (*run_team)(void (*member)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_index)();
  int (*thread_count)();
};

static const ThreadPool* pool;
static int max_threads;

// Waking a thread costs about as much as this many elements of simple work.
constexpr i64 kElementsPerThread = 16384;

// Calls body(begin, end) on even shares of [0, count), where an item touches `elements` elements.
// Results must not depend on the shares, so that the thread count never changes them.
template <class Body>
void parallel_for(i64 count, i64 elements, Body body) {
  i64 wanted = smaller(count, count * elements / kElementsPerThread);
  i64 threads = smaller<i64>(wanted, __atomic_load_n(&max_threads, __ATOMIC_RELAXED));
  struct Job {
    Body& body;
    i64 count;
    bool shared;
  } job{body, count, threads > 1 && pool->run_team};
  void (*member)(void*) = [](void* data) __attribute__((noinline)) {
    Job& job = *static_cast<Job*>(data);
    i64 me = job.shared ? pool->thread_index() : 0, all = job.shared ? pool->thread_count() : 1;
    job.body(job.count * me / all, job.count * (me + 1) / all);
  };
  if (job.shared) {
    pool->run_team(member, &job, threads, 0);
  } else {
    member(&job);
  }
}

}  // namespace ok
