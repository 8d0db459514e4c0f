// What every part of a simulator's runtime needs. The parts are headers, built as one unit.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#define OKSIM_EXPORT extern "C" __attribute__((visibility("default")))
#define OKSIM_COLD __attribute__((noinline, cold))
#define OKSIM_CALLER uintptr_t(__builtin_return_address(0))

namespace oksim {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

__attribute__((format(printf, 1, 0))) inline std::string vformat(const char* pattern,
                                                                 va_list values) {
  char* text = nullptr;
  std::string result = vasprintf(&text, pattern, values) < 0 ? "" : text;
  free(text);
  return result;
}

__attribute__((format(printf, 1, 2))) inline std::string format(const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  std::string result = vformat(pattern, values);
  va_end(values);
  return result;
}

// Address space that reads as zeros and costs nothing until it is written. Null if there is none.
inline char* reserve(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

inline char* must_have(void* memory) {
  if (memory) return static_cast<char*>(memory);
  fputs("opkiln: the simulator is out of memory\n", stderr);
  abort();
}

// Page faults are most of the cost of filling a large array.
inline void prefer_huge_pages(void* start, size_t bytes) {
  if (bytes >= 8 << 20) madvise(start, bytes, MADV_HUGEPAGE);
}

// An array that starts as zeros. A large one takes memory only where it is written.
template <class T>
class Zeros {
 public:
  Zeros() = default;
  explicit Zeros(size_t count) {
    size_t bytes = count * sizeof(T);
    char* start = must_have(bytes < kLarge ? calloc(1, bytes + 1) : reserve(bytes));
    prefer_huge_pages(start, bytes);
    data_ = {reinterpret_cast<T*>(start), Release{bytes}};
  }
  T* get() const { return data_.get(); }

 private:
  static constexpr size_t kLarge = 1 << 20;
  struct Release {
    size_t bytes;
    void operator()(T* start) const { bytes < kLarge ? free(start) : void(munmap(start, bytes)); }
  };
  std::unique_ptr<T, Release> data_{nullptr, Release{0}};
};

}  // namespace oksim
