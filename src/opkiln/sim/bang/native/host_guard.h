// Host code that runs at native speed is not traced. So that it still cannot touch device memory
// unnoticed, GDRAM's pages are closed, apart from those that a launch or a copy is using.
#pragma once
#include "signals.h"
#include "state.h"

namespace oksim {

class HostGuard {
 public:
  void start() {
    if (std::exchange(is_on_, true)) return;
    mprotect((void*)memory.gdram, Memory::kArena, PROT_NONE);
    struct sigaction action{};
    action.sa_sigaction = on_fault, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &action, &previous_);
  }

  // Whole huge pages are opened, so that none is split.
  void open(uintptr_t begin, uintptr_t end) {
    if (!is_on_ || begin - memory.gdram >= Memory::kArena || open_.covers(begin, end)) return;
    begin = std::max(begin / kPage * kPage, memory.gdram), end = (end + kPage - 1) / kPage * kPage;
    mprotect((void*)begin, end - begin, PROT_READ | PROT_WRITE);
    open_.add(begin, end);
  }

  void close() {
    open_.for_each(0, -1, [](uintptr_t begin, uintptr_t end) {
      mprotect((void*)begin, end - begin, PROT_NONE);
    });
    open_.clear();
  }

 private:
  // Any other fault happens again when this returns, and then goes to the handler from before.
  static void on_fault(int, siginfo_t* info, void* context) {
    sigaction(SIGSEGV, &previous_, nullptr);
    if (running || !memory.is_device(uintptr_t(info->si_addr))) return;
    report.add({"out-of-bounds", kError, interrupted_at(context) + 1},
               "host code reads or writes device memory", "copy it with cnrtMemcpy");
    exit(1);
  }

  static constexpr uintptr_t kPage = 2 << 20;
  static inline struct sigaction previous_;
  bool is_on_ = false;
  Ranges open_;
};

inline HostGuard host_guard;

}  // namespace oksim
