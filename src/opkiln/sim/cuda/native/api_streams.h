// The runtime API for streams, events and host functions. An event's time is an estimate,
// or the host's clock where nothing is counted.
#pragma once
#include <chrono>

#include "operations.h"
#include "timeline.h"

struct CUevent_st {
  unsigned flags;
  std::optional<double> time;  // in microseconds
  oksim::Clock after;
  oksim::Capture capture;  // if it was last recorded during one
};

namespace oksim {

inline cudaError_t record_now(cudaEvent_t event, const Clock& after) {
  const std::chrono::duration<double, std::micro> now =
      std::chrono::steady_clock::now().time_since_epoch();
  *event = {event->flags, timeline.is_started() ? timeline.read_us() : now.count(), after};
  return cudaSuccess;
}

inline cudaError_t wait_for_stream(cudaStream_t handle) {
  return with_stream(handle, [](CUstream_st& stream) {
    return stream.capture.graph ? cudaErrorStreamCaptureUnsupported
                                : wait_for(&streams.catch_up(stream));
  });
}

}  // namespace oksim

// A kernel's own launches run one after another, so the streams and events that it makes are null.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  if (oksim::in_kernel()) return *stream = nullptr, cudaSuccess;
  return oksim::api_call(
      [&] { return *stream = oksim::streams.create(flags, priority), cudaSuccess; }, false);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  using namespace oksim;
  auto body = [&] {
    return streams.created.count(stream) ? (streams.destroy(stream), cudaSuccess)
                                         : cudaErrorInvalidResourceHandle;
  };
  return in_kernel() ? cudaSuccess : api_call(body, false);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  return oksim::with_stream(
      handle, [&](auto& stream) { return *priority = stream.priority, cudaSuccess; }, false);
}
cudaError_t cudaStreamGetFlags(cudaStream_t handle, unsigned* flags) {
  return oksim::with_stream(
      handle, [&](auto& stream) { return *flags = stream.flags, cudaSuccess; }, false);
}
cudaError_t cudaStreamGetDevice(cudaStream_t, int* device) { return *device = 0, oksim::status(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return oksim::status();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  oksim::note("wait");
  return oksim::wait_for_stream(stream);
}
// The work has always been done, and the host now knows that.
cudaError_t cudaStreamQuery(cudaStream_t stream) { return oksim::wait_for_stream(stream); }

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return oksim::submit(stream, cudaGraphNodeTypeHost, [=] {
    // The function may tell a thread of the host that the stream has come this far.
    oksim::wait_for(&oksim::streams.before_current);
    function(data);
    return cudaSuccess;
  });
}

// Unlike a host function, a callback cannot be captured.
cudaError_t cudaStreamAddCallback(cudaStream_t handle, cudaStreamCallback_t function, void* data,
                                  unsigned) {
  std::function<void()> call = [=] { function(handle, cudaSuccess, data); };
  auto run = [](void* it) { (*static_cast<decltype(call)*>(it))(); };
  return oksim::with_stream(handle, [&](CUstream_st& stream) {
    return stream.capture.graph ? cudaErrorStreamCaptureUnsupported
                                : cudaLaunchHostFunc(handle, run, &call);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = oksim::in_kernel() ? nullptr : new CUevent_st{flags};
  return oksim::status();
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return oksim::status(event || oksim::in_kernel() ? cudaSuccess : cudaErrorInvalidResourceHandle);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  using namespace oksim;
  auto record = [&](CUstream_st& stream) {
    if (!event) return cudaErrorInvalidResourceHandle;
    if (!stream.capture.graph) return record_now(event, streams.catch_up(stream));
    if (flags & cudaEventRecordExternal)
      add_node(stream.capture, cudaGraphNodeTypeEventRecord,
               [=] { return record_now(event, streams.before_current); });
    event->capture = stream.capture;
    return cudaSuccess;
  };
  return in_kernel() ? cudaSuccess : with_stream(handle, record, false);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

// Waiting for an event of a capture makes the stream part of that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  using namespace oksim;
  auto wait = [&](CUstream_st& stream) {
    if (!event) return cudaErrorInvalidResourceHandle;
    stream.after.raise(event->after);
    if (!event->capture.graph) return cudaSuccess;
    stream.capture.graph = event->capture.graph;
    std::vector<cudaGraphNode_t>& last = stream.capture.last;
    for (cudaGraphNode_t node : event->capture.last)
      if (!std::count(last.begin(), last.end(), node)) last.push_back(node);
    return cudaSuccess;
  };
  return in_kernel() ? cudaSuccess : with_stream(handle, wait, false);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return oksim::api_call(
      [&] { return event ? oksim::wait_for(&event->after) : cudaErrorInvalidResourceHandle; });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  oksim::note("wait");
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  auto is_timed = [](cudaEvent_t event) {
    return event && event->time && !(event->flags & cudaEventDisableTiming);
  };
  if (!is_timed(start) || !is_timed(end)) return oksim::status(cudaErrorInvalidResourceHandle);
  *milliseconds = (*end->time - *start->time) / 1e3;
  oksim::note("timer");
  if (static bool is_told = false; !std::exchange(is_told, true) && oksim::report.path)
    oksim::report.write(R"({"record": "timer", "frames": [0]})");
  return oksim::status();
}
