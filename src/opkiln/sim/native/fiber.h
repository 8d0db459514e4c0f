// Fibers: stacks that take turns on one thread of the host.
//
// On x86-64 a switch saves six registers. ucontext, which serves other processors, makes a system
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
  void switch_to(Context& next) { swapcontext(&saved, &next.saved); }
};

}  // namespace oksim
#else

// It ends in a jump because the processor would predict a `ret` wrongly every time.
extern "C" __attribute__((visibility("hidden"))) void oksim_switch(void** save, void* restore);
asm(R"(
  .pushsection .text
  .p2align 4
  .globl oksim_switch
  .hidden oksim_switch
oksim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace oksim {

struct Context {
  void* top;

  void start_at(void (*entry)(), char* stack, size_t bytes) {
    // Six registers, the entry, and a null return address at which a backtrace stops.
    void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    frame[7] = nullptr;
    top = frame;
  }
  void switch_to(Context& next) { oksim_switch(&top, next.top); }
};

}  // namespace oksim
#endif

namespace oksim {

struct Fiber : Context {
  static constexpr size_t kStackBytes = 1 << 20, kGuardBytes = 64 << 10;
  // Each stack takes two of the 65530 mappings that Linux allows a process.
  static constexpr size_t kMost = 24576;
  char* const stack = must_have(reserve(kStackBytes));

  Fiber() { mprotect(stack, kGuardBytes, PROT_NONE); }
  ~Fiber() { munmap(stack, kStackBytes); }
  Fiber(const Fiber&) = delete;

  // `entry` never returns. Stacks start at different offsets, or all would share a few cache sets.
  void start_at(void (*entry)()) {
    static size_t started = 0;
    Context::start_at(entry, stack, kStackBytes - started++ % 101 * 320);
  }
};

}  // namespace oksim
