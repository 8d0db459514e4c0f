// The symbols that a CPU library exports. OK_ENTRY names the function behind them.
#pragma once
#include "parallel.h"
#include "refusal.h"

namespace ok {

template <class T>
constexpr int aligned_for(int offset) {
  return ceil_div<int>(offset, alignof(T)) * alignof(T);
}

// Reads a function's arguments from bytes laid out as a struct of them would be.
template <class Function> struct Unpack;

template <>
struct Unpack<void()> {
  static constexpr int end(int offset) { return offset; }
  template <auto kFunction, class... Ready>
  static OK_INLINE int call(const char*, int, const Ready&... ready) {
    if constexpr (kSame<decltype(kFunction(ready...)), void>) {
      return kFunction(ready...), 0;
    } else {
      return kFunction(ready...);
    }
  }
};

template <class First, class... Rest>
struct Unpack<void(First, Rest...)> {
  static constexpr int after(int offset) { return aligned_for<First>(offset) + sizeof(First); }
  static constexpr int end(int offset) { return Unpack<void(Rest...)>::end(after(offset)); }

  template <auto kFunction, class... Ready>
  static OK_INLINE int call(const char* bytes, int offset, const Ready&... ready) {
    First first;
    __builtin_memcpy(&first, bytes + aligned_for<First>(offset), sizeof(First));
    return Unpack<void(Rest...)>::template call<kFunction>(bytes, after(offset), ready..., first);
  }
};

template <class Result, class... Arguments>
Unpack<void(Arguments...)> unpacker_of(Result (*)(Arguments...));

constexpr auto kEntry = &OK_ENTRY;
using Entry = decltype(unpacker_of(kEntry));

// Returns how many bytes of arguments ok_run expects.
extern "C" __attribute__((visibility("default"))) int ok_connect(const ThreadPool* shared) {
  pool = shared;
  return Entry::end(0);
}

// Returns 0, unless the function has refused its data. ok_refusal then says why.
extern "C" __attribute__((visibility("default"))) int ok_run(const char* arguments, int threads) {
  __atomic_store_n(&max_threads, threads, __ATOMIC_RELAXED);
  return Entry::call<kEntry>(arguments, 0);
}

extern "C" __attribute__((visibility("default"))) const char* ok_refusal() { return refusal; }

}  // namespace ok
