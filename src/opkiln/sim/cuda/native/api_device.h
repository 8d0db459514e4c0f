// The runtime API for errors, the device, streams and events.
//
// Work runs at the moment it is issued. That is one of the orders that streams allow, so a stream
// needs no state, and an event is only a reading of the host's clock.
#pragma once
#include <time.h>

#include "api_memory.h"

struct CUevent_st {
  unsigned flags;
  double milliseconds = -1;
};

namespace oksim {

cudaError_t synchronize() {
  note("wait");
  return waiting_call([] { return cudaSuccess; });
}
cudaError_t status(cudaError_t own) {
  return api_call([&] { return own; });
}

cudaError_t set_shared_limit(const void* function, int bytes) {
  return api_call([&] {
    Kernel* kernel = kernel_at(uintptr_t(function));
    if (!kernel) return cudaErrorInvalidDeviceFunction;
    if (bytes < 0 || bytes + kernel->static_shared > kernel->module->card->most_shared_kib * 1024u) return cudaErrorInvalidValue;
    kernel->dynamic_limit = bytes;
    return cudaSuccess;
  });
}

cudaError_t occupancy(int* blocks, const void* function, int threads, size_t shared_bytes) {
  return api_call([&] {
    Kernel* kernel = kernel_at(uintptr_t(function));
    if (!kernel) return cudaErrorInvalidDeviceFunction;
    if (threads < 1) return cudaErrorInvalidValue;
    *blocks = threads > int(kMostThreads)
                  ? 0
                  : blocks_per_processor(*kernel->module->card, threads, kernel->static_shared + shared_bytes);
    return cudaSuccess;
  });
}

}  // namespace oksim

cudaError_t cudaPeekAtLastError() { return oksim::last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = oksim::last_error;
  if (error != oksim::sticky_error) oksim::last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) {
#define OKSIM_CASE(name, code, text) \
  if (error == code) return #name;
  OKSIM_ERRORS(OKSIM_CASE)
#undef OKSIM_CASE
  return "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t error) {
#define OKSIM_CASE(name, code, text) \
  if (error == code) return text;
  OKSIM_ERRORS(OKSIM_CASE)
#undef OKSIM_CASE
  return "unrecognized error code";
}

cudaError_t cudaDeviceReset() {
  using namespace oksim;
  synchronize();
  std::lock_guard lock(device_lock);
  for (auto& entry : memory.regions) memory.release(entry.first);
  return last_error = sticky_error = cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  using namespace oksim;
  if (device != 0) return status(cudaErrorInvalidDevice);
  *p = {};
  p->totalGlobalMem = memory.capacity;
  const Card& card = *modules.back().card;
  p->major = card.arch / 10, p->minor = card.arch % 10;
  p->multiProcessorCount = card.processors;
  p->maxThreadsPerMultiProcessor = card.threads_per_processor;
  p->maxBlocksPerMultiProcessor = card.blocks_per_processor;
  p->maxThreadsPerBlock = kMostThreads;
  p->sharedMemPerBlock = kDefaultShared;
  p->sharedMemPerBlockOptin = card.most_shared_kib << 10;
  p->sharedMemPerMultiprocessor = card.shared_kib_per_processor << 10;
  memcpy(p->maxThreadsDim, &kLargestBlock, sizeof p->maxThreadsDim);
  memcpy(p->maxGridSize, &kLargestGrid, sizeof p->maxGridSize);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{flags};
  return oksim::status();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return oksim::status(event ? cudaSuccess : cudaErrorInvalidResourceHandle);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  if (event) event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
  return oksim::status(event ? cudaSuccess : cudaErrorInvalidResourceHandle);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  auto is_timed = [](cudaEvent_t event) {
    return event && event->milliseconds >= 0 && !(event->flags & cudaEventDisableTiming);
  };
  if (!is_timed(start) || !is_timed(end)) return oksim::status(cudaErrorInvalidResourceHandle);
  *milliseconds = end->milliseconds - start->milliseconds;
  return oksim::status();
}
