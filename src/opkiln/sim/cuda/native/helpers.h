// Threads of the host that help with a launch's unchecked blocks, one for each further core.
#pragma once
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <condition_variable>
#include <functional>

#include "signals.h"
#include "state.h"

namespace oksim {

// The time limit's signal asks where the program is, so only a thread that is working may take it.
inline void take_timeouts(bool takes) {
  sigset_t timeout;
  sigemptyset(&timeout);
  sigaddset(&timeout, SIGTERM);
  if (report.path) pthread_sigmask(takes ? SIG_UNBLOCK : SIG_BLOCK, &timeout, nullptr);
}

class Helpers {
 public:
  // The threads never end, and a forked child has none of them, so it gets new ones.
  static Helpers& get() {
    static Helpers* helpers;
    if (!helpers || helpers->process_ != getpid()) helpers = new Helpers;
    return *helpers;
  }

  // Every helper runs the job once, unless `finish` comes first.
  void start(std::function<void()> job) {
    std::lock_guard lock(mutex_);
    job_ = std::move(job);
    ++jobs_;
    changed_.notify_all();
  }

  void finish() {
    take_timeouts(false);
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    changed_.wait(lock, [&] { return busy_ == 0; });
    take_timeouts(true);
  }

 private:
  // A program's shared variables are thread_local, and those lie on each thread's stack.
  static constexpr size_t kStackBytes = 256 << 20;
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> job_;
  u64 jobs_ = 0, busy_ = 0;

  Helpers() {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    auto serve = [](void* self) -> void* { static_cast<Helpers*>(self)->serve(); };
    for (pthread_t thread; --count > 0;) pthread_create(&thread, &attributes, serve, this);
    pthread_attr_destroy(&attributes);
  }

  [[noreturn]] void serve() {
    worker = new Worker;
    if (report.path) give_signals_a_stack();
    std::unique_lock lock(mutex_);
    for (u64 done = 0;;) {
      take_timeouts(false);
      changed_.wait(lock, [&] { return job_ && jobs_ != done; });
      take_timeouts(true);
      std::function<void()> job = job_;
      done = jobs_;
      ++busy_;
      lock.unlock();
      job();
      lock.lock();
      --busy_;
      changed_.notify_all();
    }
  }
};

}  // namespace oksim
