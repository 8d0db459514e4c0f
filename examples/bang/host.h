// What the example programs share: a buffer on both sides, and a timed launch.
#pragma once
#include <bang.h>

#include <cstdio>
#include <vector>

template <class T>
struct Buffer {
  std::vector<T> host;
  T* device;

  explicit Buffer(size_t count) : host(count) { CNRT_CHECK(cnrtMalloc((void**)&device, bytes())); }
  ~Buffer() { cnrtFree(device); }
  size_t bytes() const { return host.size() * sizeof(T); }
  void upload() { CNRT_CHECK(cnrtMemcpy(device, host.data(), bytes(), cnrtMemcpyHostToDev)); }
  void download() { CNRT_CHECK(cnrtMemcpy(host.data(), device, bytes(), cnrtMemcpyDevToHost)); }

  // The same numbers on every run, from `low` to `high`.
  void upload_random(float low, float high) {
    unsigned state = 1;
    for (T& value : host) {
      state = state * 1664525u + 1013904223u;
      value = low + (high - low) * (state >> 8) * 0x1p-24f;
    }
    upload();
  }
};

// Calls launch(queue), waits for it, and returns the microseconds between two notifiers.
template <class Launch>
float timed(Launch launch) {
  cnrtQueue_t queue;
  cnrtNotifier_t start, end;
  float microseconds;
  CNRT_CHECK(cnrtQueueCreate(&queue));
  CNRT_CHECK(cnrtNotifierCreate(&start));
  CNRT_CHECK(cnrtNotifierCreate(&end));
  CNRT_CHECK(cnrtPlaceNotifier(start, queue));
  launch(queue);
  CNRT_CHECK(cnrtPlaceNotifier(end, queue));
  CNRT_CHECK(cnrtQueueSync(queue));
  CNRT_CHECK(cnrtNotifierDuration(start, end, &microseconds));
  cnrtNotifierDestroy(start), cnrtNotifierDestroy(end), cnrtQueueDestroy(queue);
  return microseconds;
}

inline int verdict(size_t wrong, size_t count, float microseconds) {
  printf("%zu of %zu wrong, %.1f us\n", wrong, count, microseconds);
  return wrong != 0;
}
