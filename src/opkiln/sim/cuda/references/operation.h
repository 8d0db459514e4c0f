// How a library's call becomes an operation of a stream.
#pragma once
#include "opkiln_sim/abi.h"

namespace oksim {

// A library's own memory accesses are not traced, so it names each run that it is about to use.
inline void will_use(const void* start, size_t bytes, bool reads, bool writes, const void* caller) {
  library_uses({size_t(start), bytes, bytes, 1}, reads, writes, caller);
}

// Issues a copy of `work`. With `waits`, the host goes on only when it has ended.
template <class Work>
bool issue(const char* name, cudaStream_t stream, bool waits, const Work& work) {
  auto run = [](void* it) { (*static_cast<Work*>(it))(); };
  auto destroy = [](void* it) { delete static_cast<Work*>(it); };
  return library_call(name, stream, waits, run, new Work(work), destroy) == cudaSuccess;
}

}  // namespace oksim
