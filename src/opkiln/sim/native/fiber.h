// Fibers: stacks that take turns on one thread of the host.
//
// On x86-64 a switch is seven instructions. ucontext, which serves other processors, makes a system
// call on each switch.
#pragma once
#include "basics.h"

#if !defined(__x86_64__) || defined(OKSIM_UCONTEXT)
#include <ucontext.h>

namespace oksim {

struct Context {
  ucontext_t saved;

  void start_at(void (*entry)(), char* stack, size_t bytes) {
    getcontext(&saved);
    saved.uc_stack = {};
    saved.uc_stack.ss_sp = stack;
    saved.uc_stack.ss_size = bytes;
    saved.uc_link = nullptr;
    makecontext(&saved, entry, 0);
  }
  void prefetch() const {}
  void switch_to(Context& next) { swapcontext(&saved, &next.saved); }
};

}  // namespace oksim
#else

namespace oksim {

struct Context {
  void *stack_pointer, *frame_pointer, *resume_at;

  void start_at(void (*entry)(), char* stack, size_t bytes) {
    void** top = reinterpret_cast<void**>(stack + bytes) - 1;
    *top = nullptr;  // the return address, at which a backtrace stops
    *this = {top, nullptr, reinterpret_cast<void*>(entry)};
  }

  void prefetch() const {
    for (int line = 0; line < 3; ++line)
      __builtin_prefetch(static_cast<char*>(stack_pointer) + 64 * line);
  }

  // Inline, with no call and no return, so that the processor's prediction of returns stays right.
  // The compiler saves whichever registers are live.
  __attribute__((always_inline)) void switch_to(Context& next) {
    Context *from = this, *to = &next;
    asm volatile(R"(
      lea 1f(%%rip), %%rax
      mov %%rsp, (%0); mov %%rbp, 8(%0); mov %%rax, 16(%0)
      mov (%1), %%rsp; mov 8(%1), %%rbp; jmp *16(%1)
    1:)"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                   "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
  }
};

}  // namespace oksim
#endif

namespace oksim {

struct Fiber : Context {
  // An odd number of pages, or all stacks would share a few sets of the TLB.
  static constexpr size_t kStackBytes = (1 << 20) + 4096, kGuardBytes = 64 << 10;
  // A stack with a guard takes two of the 65530 mappings that Linux allows a process, and each
  // loaded kernel takes five. Stacks without one merge into a single mapping.
  static constexpr size_t kMost = 24576, kMostGuarded = 4096;
  char* const stack = must_have(reserve(kStackBytes));

  explicit Fiber(bool has_guard = true) {
    if (has_guard) mprotect(stack, kGuardBytes, PROT_NONE);
  }
  ~Fiber() { munmap(stack, kStackBytes); }
  Fiber(const Fiber&) = delete;

  // `entry` never returns. Stacks start at different offsets, or all would share a few cache sets.
  void start_at(void (*entry)()) {
    Context::start_at(entry, stack, kStackBytes - uintptr_t(stack) / kStackBytes % 11 * 320);
  }
};

}  // namespace oksim
