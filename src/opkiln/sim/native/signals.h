// Say where a program was when it crashed or ran out of time. Never used inside Python.
#pragma once
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include "report.h"

namespace oksim {

// The simulator's part: who is running, such as "thread 3 of block 0".
std::string who();
void flush_output();

inline uintptr_t interrupted_at(void* context) {
  [[maybe_unused]] auto& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  return machine.gregs[REG_RIP];
#elif defined(__aarch64__)
  return machine.pc;
#else
  return 0;
#endif
}

inline void on_signal(int number, siginfo_t* info, void* context) {
  alarm(2);  // nothing below is safe in a handler, so it might hang
  uintptr_t site = interrupted_at(context) + 1;
  if (number == SIGTERM) {
    report.add({"timeout", kError, site}, who() + " was still running here at the time limit",
               "look for a loop that never ends, or raise --timeout");
  } else if (number == SIGFPE) {
    report.add({"crash", kError, site}, who() + " divides an integer by zero", "");
  } else if (number == SIGSEGV || number == SIGBUS) {
    report.add({"crash", kError, site}, who() + format(" crashed at address %p", info->si_addr),
               "look for a bad pointer or index, or for a stack overflow");
  } else {
    report.add({"crash", kError, site}, who() + " stopped: " + strsignal(number), "");
  }
  flush_output();
  raise(number);
}

// A stack overflow leaves no room for the handler. Each thread calls this for itself.
inline void give_signals_a_stack() {
  stack_t spare{};
  spare.ss_size = 256 << 10;
  spare.ss_sp = reserve(spare.ss_size);
  sigaltstack(&spare, nullptr);
}

inline void report_signals() {
  give_signals_a_stack();
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESETHAND;
  for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT, SIGTERM})
    sigaction(number, &action, nullptr);
  void* first;
  backtrace(&first, 1);  // loads the unwinder now
}

}  // namespace oksim
