// How an API call becomes an operation: it runs now, or a graph captures it.
#pragma once
#include "overlap.h"
#include "timeline.h"

struct CUgraphNode_st {
  cudaGraphNodeType type;
  oksim::Work work;
  std::vector<cudaGraphNode_t> dependencies;
  const CUgraphNode_st* original = this;  // in the graph that this one was copied from
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::function<void()>> resets;  // Each launch starts with these.
};

namespace oksim {

inline thread_local cudaError_t last_error = cudaSuccess;
inline cudaError_t sticky_error = cudaSuccess;  // after a fault, every call fails with it

inline std::string device_output;
inline std::vector<std::pair<u32, std::string>> launch_output;  // by block

inline void collect_output() {
  for (const auto& [block_id, text] : std::exchange(launch_output, {})) device_output += text;
}

// A GPU prints only when the host waits for it.
void flush_output() {
  collect_output();
  fwrite(device_output.data(), 1, device_output.size(), stdout);
  fflush(stdout);
  device_output.clear();
}

// The host has waited for these operations, or with no clock, for all.
inline cudaError_t wait_for(const Clock* clock) {
  clock ? streams.waited_for.raise(*clock) : streams.wait_for_everything();
  unfinished.forget_finished();
  if (!device_output.empty()) flush_output();
  return cudaSuccess;
}

// Refers to a lambda without its type, which saves compiling `api_call` once for each caller.
class Body {
 public:
  template <class Lambda>
  Body(const Lambda& lambda)
      : lambda_(&lambda),
        call_([](const void* it) { return (*static_cast<const Lambda*>(it))(); }) {}
  cudaError_t operator()() const { return call_(lambda_); }

 private:
  const void* lambda_;
  cudaError_t (*call_)(const void*);
};

inline const char* last_kernel = "";  // The listener has not yet heard of this launch.

// A framework's caller gets an exception where a program would get an error code.
inline void throw_findings(std::unique_lock<std::recursive_mutex> held) {
  if (!is_in_session) sticky_error = cudaSuccess;
  if (const char* error = tell_listener(std::exchange(last_kernel, ""), std::move(held))) {
    last_error = cudaSuccess;
    throw std::runtime_error(error);
  }
}

// Every call that needs the device goes through here, and has its memory open meanwhile.
__attribute__((noinline)) inline cudaError_t api_call(Body body, bool uses_memory = true) {
  if (in_kernel())
    fail_unsupported(0, "a call of the runtime API that the simulator has only for the host");
  std::unique_lock lock(device_lock);
  static int depth = 0;
  if (uses_memory && depth++ == 0) host_guard.open();
  if (sticky_error) wait_for(nullptr);  // A fault ends all work.
  cudaError_t error = sticky_error ? sticky_error : body();
  if (uses_memory && --depth == 0 && (is_in_session || listener)) {
    host_guard.close();
    throw_findings(std::move(lock));
  }
  return error ? last_error = error : error;
}

// An earlier fault, or else `own`.
inline cudaError_t status(cudaError_t own = cudaSuccess) {
  return in_kernel() ? own : api_call([&] { return own; }, false);
}

template <class Use>
cudaError_t with_stream(cudaStream_t handle, Use use, bool uses_memory = true) {
  auto body = [&] {
    cudaStream_t stream = streams.find(handle);
    return stream ? use(*stream) : cudaErrorInvalidResourceHandle;
  };
  return api_call(body, uses_memory);
}

inline void add_node(Capture& capture, cudaGraphNodeType type, Work work) {
  CUgraphNode_st& node = capture.graph->nodes.emplace_back();
  node.type = type, node.work = std::move(work), node.dependencies = capture.last;
  capture.last = {&node};
}

// Issues work to a stream. With `waits`, the host goes on only when it has ended.
inline cudaError_t submit(cudaStream_t handle, cudaGraphNodeType type, Work work,
                          bool waits = false) {
  return with_stream(handle, [&](CUstream_st& stream) {
    if (stream.capture.graph) return add_node(stream.capture, type, std::move(work)), cudaSuccess;
    streams.begin(stream.lane, streams.catch_up(stream));
    cudaError_t error = work();
    if (waits) wait_for(&stream.after);
    return error;
  });
}

inline cudaError_t refuse(uintptr_t site, const std::string& message, const char* hint) {
  Finding finding{"out-of-bounds", kError, site};
  if (options.check && report.is_new(finding)) report.add(finding, message, hint);
  return cudaErrorInvalidValue;
}

// Validates a span that the current operation reads or writes, and checks it for races. `region` is
// left null for ordinary host memory.
inline cudaError_t use_span(const Span& span, bool writes, bool must_be_device, uintptr_t site,
                            Region*& region) {
  region = memory.find(span.start);
  auto what = [&] {
    return streams.current.name +
           ((writes ? " writes " : " reads ") + place(span.start, span.bytes()));
  };
  if (!span.start)
    return refuse(site, what() + ", a null pointer", "check that the allocation succeeded");
  if (region ? !region->holds(span.start, span.bytes()) || region->space == Space::kFreed
             : span.start - memory.arena < 2 * memory.half_arena)
    return refuse(site, what(), "sizes are in bytes, and must fit a live allocation");
  if (must_be_device && !region)
    return refuse(site, what() + ", which is not device memory",
                  "check the direction, in which the destination comes first, and the pointers");
  if (region && options.check) check_transfer(*region, span, writes, site);
  return cudaSuccess;
}

cudaError_t library_call(const char* name, cudaStream_t stream, bool waits, void (*run)(void*),
                         void* closure, void (*destroy)(void*)) {
  std::shared_ptr<void> kept(closure, destroy);
  auto work = [=] {
    streams.current.name = name;
    timeline.add_traffic(0);
    try {
      run(kept.get());
    } catch (cudaError_t error) {
      return sticky_error = error;  // The library's kernel would have faulted.
    }
    return cudaSuccess;
  };
  return submit(stream, cudaGraphNodeTypeKernel, work, waits);
}

void library_multiplies(double products, int bits) { timeline.add_product(products, bits); }

void library_uses(const Span& span, bool reads, bool writes, const void* caller) {
  if (!span.bytes()) return;
  timeline.add_library_bytes(double(span.width) * span.rows * (reads + writes));
  const uintptr_t site = uintptr_t(caller);
  Region* region;
  // Only the checker is told of memory that Python lends.
  if (use_span(span, writes, options.check, site, region)) throw cudaErrorIllegalAddress;
  for (size_t row = 0; region && region->written && row < span.rows; ++row) {
    const uintptr_t start = span.start + row * span.pitch;
    const uintptr_t unset = reads ? region->first_unwritten(start, span.width) : start + span.width;
    if (Finding finding{"uninitialized", kError, site};
        unset < start + span.width && report.is_new(finding))
      report.add(finding,
                 streams.current.name + (" reads " + place(unset, 1, *region)) +
                     " that nothing has written",
                 "check the sizes and leading dimensions; the output is read too unless beta is 0");
    if (writes) region->set_written(start, span.width);
  }
}

}  // namespace oksim
