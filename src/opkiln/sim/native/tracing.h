// Every memory access of unmodified code, as a call.
//
// The code is compiled with -fsanitize=thread but linked with these functions, not with
// ThreadSanitizer. The linker's --wrap sends memcpy, memmove and memset here too.
#pragma once
#include "basics.h"

namespace oksim {

// The simulator's part. Each is called just before the access, by the code that returns to `site`.
inline void on_access(uintptr_t address, size_t size, bool writes, uintptr_t site);
inline void on_volatile(uintptr_t address, size_t size, bool writes, uintptr_t site);

}  // namespace oksim

#define OKSIM_HOOK(name, handler, size, writes)          \
  OKSIM_EXPORT void __tsan_##name(uintptr_t address) {   \
    oksim::handler(address, size, writes, OKSIM_CALLER); \
  }
#define OKSIM_HOOKS(prefix, size)                                   \
  OKSIM_HOOK(prefix##read##size, on_access, size, false)            \
  OKSIM_HOOK(prefix##write##size, on_access, size, true)            \
  OKSIM_HOOK(prefix##volatile_read##size, on_volatile, size, false) \
  OKSIM_HOOK(prefix##volatile_write##size, on_volatile, size, true)
OKSIM_HOOKS(, 1)
OKSIM_HOOKS(, 2)
OKSIM_HOOKS(, 4)
OKSIM_HOOKS(, 8)
OKSIM_HOOKS(, 16)
OKSIM_HOOKS(unaligned_, 2)
OKSIM_HOOKS(unaligned_, 4)
OKSIM_HOOKS(unaligned_, 8)
OKSIM_HOOKS(unaligned_, 16)

OKSIM_HOOK(vptr_read, on_access, sizeof(void*), false)
OKSIM_HOOK(vptr_update, on_access, sizeof(void*), true)

OKSIM_EXPORT void __tsan_read_range(uintptr_t address, size_t size) {
  if (size) oksim::on_access(address, size, false, OKSIM_CALLER);
}
OKSIM_EXPORT void __tsan_write_range(uintptr_t address, size_t size) {
  if (size) oksim::on_access(address, size, true, OKSIM_CALLER);
}

OKSIM_EXPORT void* __wrap_memmove(void* to, const void* from, size_t size) {
  if (size) oksim::on_access(uintptr_t(to), size, true, OKSIM_CALLER);
  if (size) oksim::on_access(uintptr_t(from), size, false, OKSIM_CALLER);
  return memmove(to, from, size);
}
OKSIM_EXPORT void* __wrap_memset(void* to, int byte, size_t size) {
  if (size) oksim::on_access(uintptr_t(to), size, true, OKSIM_CALLER);
  return memset(to, byte, size);
}
OKSIM_EXPORT void* __wrap_memcpy(void*, const void*, size_t)
    __attribute__((alias("__wrap_memmove")));
OKSIM_EXPORT void* __tsan_memcpy(void*, const void*, size_t)
    __attribute__((alias("__wrap_memmove")));
OKSIM_EXPORT void* __tsan_memmove(void*, const void*, size_t)
    __attribute__((alias("__wrap_memmove")));
OKSIM_EXPORT void* __tsan_memset(void*, int, size_t) __attribute__((alias("__wrap_memset")));

// The rest only has to work: host code reaches it through std::atomic and std::shared_ptr.
OKSIM_EXPORT void __tsan_init() {}
OKSIM_EXPORT void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
OKSIM_EXPORT void __tsan_atomic_signal_fence(int) {}

#define OKSIM_HOST_ATOMIC(bits, result, name, ...) \
  OKSIM_EXPORT result __tsan_atomic##bits##_##name(uint##bits##_t* at, ##__VA_ARGS__)
#define OKSIM_UPDATE(bits, T, name, builtin)                \
  OKSIM_HOST_ATOMIC(bits, T, name, T value) {               \
    return __atomic_##builtin(at, value, __ATOMIC_SEQ_CST); \
  }
#define OKSIM_COMPARE(bits, T, name)                                                 \
  OKSIM_HOST_ATOMIC(bits, int, name, T* expected, T value) {                         \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, \
                                       __ATOMIC_SEQ_CST);                            \
  }
#define OKSIM_ATOMICS(bits, T)                                                                     \
  OKSIM_HOST_ATOMIC(bits, T, load) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }               \
  OKSIM_HOST_ATOMIC(bits, void, store, T value) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); } \
  OKSIM_HOST_ATOMIC(bits, T, compare_exchange_val, T old, T value) {                               \
    return __sync_val_compare_and_swap(at, old, value);                                            \
  }                                                                                                \
  OKSIM_COMPARE(bits, T, compare_exchange_strong)                                                  \
  OKSIM_COMPARE(bits, T, compare_exchange_weak)                                                    \
  OKSIM_UPDATE(bits, T, exchange, exchange_n)                                                      \
  OKSIM_UPDATE(bits, T, fetch_add, fetch_add)                                                      \
  OKSIM_UPDATE(bits, T, fetch_sub, fetch_sub)                                                      \
  OKSIM_UPDATE(bits, T, fetch_and, fetch_and)                                                      \
  OKSIM_UPDATE(bits, T, fetch_or, fetch_or)                                                        \
  OKSIM_UPDATE(bits, T, fetch_xor, fetch_xor)
OKSIM_ATOMICS(8, uint8_t)
OKSIM_ATOMICS(16, uint16_t)
OKSIM_ATOMICS(32, uint32_t)
OKSIM_ATOMICS(64, uint64_t)
