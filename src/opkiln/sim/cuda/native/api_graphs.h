// The runtime API for graphs. Every node is made by capturing the ordinary call, and a launch runs
// the nodes as operations that only the graph's edges order.
#pragma once
#include "api_copies.h"
#include "api_kernels.h"
#include "api_streams.h"

struct CUgraphExec_st : CUgraph_st {
  oksim::Clock last_launch;
};

namespace oksim {

using Nodes = const cudaGraphNode_t*;

// Copies a graph, with each node after those that it depends on. Returns false if it has a cycle.
inline bool copy_graph(const CUgraph_st& from, CUgraph_st& to) {
  to = {{}, from.resets};
  std::map<const CUgraphNode_st*, cudaGraphNode_t> copies;
  auto is_copied = [&](const CUgraphNode_st* node) { return copies.count(node); };
  for (size_t before = -1; before != to.nodes.size();) {
    before = to.nodes.size();
    for (const CUgraphNode_st& node : from.nodes) {
      if (is_copied(&node) ||
          !std::all_of(node.dependencies.begin(), node.dependencies.end(), is_copied))
        continue;
      CUgraphNode_st& copy = *(copies[&node] = &to.nodes.emplace_back(node));
      copy.original = &node;
      for (cudaGraphNode_t& dependency : copy.dependencies) dependency = copies[dependency];
    }
  }
  return to.nodes.size() == from.nodes.size();
}

inline std::shared_ptr<CUgraph_st> clone_of(const CUgraph_st* graph) {
  auto clone = std::make_shared<CUgraph_st>();
  copy_graph(*graph, *clone);
  return clone;
}

// Runs a graph whose nodes are in order. `after` is what it follows, and then includes the graph.
inline cudaError_t run_graph(const CUgraph_st& graph, Clock& after) {
  // A node goes on in the lane of a dependency if it can. Lanes are shared between graphs, which
  // can hide a race between two of them, and never invents one.
  static std::vector<u32> lanes;
  struct Done {
    Clock after;
    u32 lane;
    bool is_continued;
  };
  std::map<const CUgraphNode_st*, Done> done;
  const Clock start = after;
  size_t used = 0;
  streams.may_overlap = true;
  for (const CUgraphNode_st& node : graph.nodes) {
    Done own{start, ~0u, false};
    for (cudaGraphNode_t dependency : node.dependencies) {
      Done& earlier = done[dependency];
      own.after.raise(earlier.after);
      if (own.lane == ~0u && !std::exchange(earlier.is_continued, true)) own.lane = earlier.lane;
    }
    if (own.lane == ~0u && used == lanes.size()) lanes.push_back(new_lane());
    if (own.lane == ~0u) own.lane = lanes[used++];
    streams.begin(own.lane, own.after);
    if (cudaError_t error = sticky_error ? sticky_error : node.work()) return error;
    own.after = streams.before_current;  // A node with a graph inside has added that.
    after.raise(own.after);
    done[&node] = std::move(own);
  }
  return cudaSuccess;
}

// Runs a graph as part of the current operation.
inline cudaError_t run_inner_graph(const CUgraph_st& graph) {
  CUgraph_st ordered;
  if (!copy_graph(graph, ordered)) return cudaErrorInvalidValue;
  Clock after = streams.before_current;
  cudaError_t error = run_graph(ordered, after);
  streams.before_current = after;
  return error;
}

// Adds the node that `issue` gives to a stream.
inline cudaError_t capture_node(cudaGraphNode_t* node, cudaGraph_t graph, Nodes dependencies,
                                size_t count,
                                const std::function<cudaError_t(cudaStream_t)>& issue) {
  return api_call([&] {
    if (!graph) return cudaErrorInvalidValue;
    cudaStream_t stream = streams.create(cudaStreamNonBlocking);
    stream->capture = {graph, {dependencies, dependencies + count}};
    cudaError_t error = issue(stream);
    if (!error) *node = &graph->nodes.back();
    streams.destroy(stream);
    return error;
  });
}

// Gives a node the work of the node that `add` makes.
template <class Add, class... Given>
cudaError_t replace_work(cudaGraphNode_t node, Add add, Given... given) {
  CUgraph_st scratch;
  cudaGraphNode_t made;
  cudaError_t error = node ? add(&made, &scratch, nullptr, 0, given...) : cudaErrorInvalidValue;
  if (!error) node->work = made->work;
  return error;
}

inline cudaGraphNode_t copy_of(cudaGraphNode_t original, CUgraph_st* graph) {
  for (CUgraphNode_st& node : graph->nodes)
    if (node.original == original) return &node;
  return nullptr;
}

// A cudaGraphConditionalHandle points to the condition's value.
inline Work conditional_work(cudaConditionalNodeParams& given) {
  given.phGraph_out = new cudaGraph_t[given.size];
  for (unsigned i = 0; i < given.size; ++i) given.phGraph_out[i] = new CUgraph_st;
  return [p = given] {
    const unsigned& value = *reinterpret_cast<unsigned*>(p.handle);
    if (p.type != cudaGraphCondTypeWhile) {
      const unsigned chosen = p.type == cudaGraphCondTypeIf ? !value : value;
      return chosen < p.size ? run_inner_graph(*p.phGraph_out[chosen]) : cudaSuccess;
    }
    while (value)
      if (cudaError_t error = sticky_error ? sticky_error : run_inner_graph(*p.phGraph_out[0]))
        return error;
    return cudaSuccess;
  };
}

}  // namespace oksim

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned) {
  return *graph = new CUgraph_st, oksim::status();
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, oksim::status(); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, oksim::status(); }

cudaError_t cudaGraphClone(cudaGraph_t* clone, cudaGraph_t graph) {
  return oksim::status(graph && oksim::copy_graph(*graph, *(*clone = new CUgraph_st))
                           ? cudaSuccess
                           : cudaErrorInvalidValue);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* to, cudaGraph_t graph, unsigned long long) {
  return oksim::status(graph && oksim::copy_graph(*graph, *(*to = new CUgraphExec_st))
                           ? cudaSuccess
                           : cudaErrorInvalidValue);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* to, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(to, graph, flags);
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t to, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo* info) {
  const bool fits = to->nodes.size() == graph->nodes.size() && oksim::copy_graph(*graph, *to);
  *info = {fits ? cudaGraphExecUpdateSuccess : cudaGraphExecUpdateErrorTopologyChanged};
  return oksim::status(fits ? cudaSuccess : cudaErrorGraphExecUpdateFailure);
}

// The launches of one graph follow each other, whatever their streams.
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  using namespace oksim;
  return with_stream(handle, [&](CUstream_st& stream) {
    if (!graph) return cudaErrorInvalidValue;
    if (stream.capture.graph) return cudaErrorStreamCaptureUnsupported;
    for (const auto& reset : graph->resets) reset();
    streams.catch_up(stream).raise(graph->last_launch);
    cudaError_t error = run_graph(*graph, stream.after);
    graph->last_launch = stream.after;
    return sticky_error ? cudaSuccess : error;  // A fault shows at the next call.
  });
}

// Capture.

cudaError_t cudaStreamBeginCaptureToGraph(cudaStream_t handle, cudaGraph_t graph,
                                          oksim::Nodes dependencies, const cudaGraphEdgeData*,
                                          size_t count, cudaStreamCaptureMode) {
  return oksim::with_stream(handle, [&](CUstream_st& stream) {
    if (&stream == &oksim::streams.legacy) return cudaErrorStreamCaptureUnsupported;
    if (stream.capture.graph) return cudaErrorIllegalState;
    stream.capture = {graph, {dependencies, dependencies + count}};
    return cudaSuccess;
  });
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return cudaStreamBeginCaptureToGraph(stream, new CUgraph_st, nullptr, nullptr, 0, mode);
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* to) {
  return oksim::with_stream(handle, [&](CUstream_st& stream) {
    const cudaGraph_t graph = stream.capture.graph;
    if (!graph) return cudaErrorIllegalState;
    if (to) *to = graph;
    for (cudaStream_t each : oksim::streams.created)
      if (each->capture.graph == graph) each->capture = {};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* state,
                                     unsigned long long* id, cudaGraph_t* graph, oksim::Nodes* last,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  auto describe = [&](CUstream_st& stream) {
    *state = stream.capture.graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (id) *id = uintptr_t(stream.capture.graph);
    if (graph) *graph = stream.capture.graph;
    if (last) *last = stream.capture.last.data();
    if (edges) *edges = nullptr;
    if (count) *count = stream.capture.last.size();
    return cudaSuccess;
  };
  return oksim::with_stream(handle, describe, false);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* state) {
  return cudaStreamGetCaptureInfo(stream, state);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t handle, cudaGraphNode_t* nodes,
                                                const cudaGraphEdgeData*, size_t count,
                                                unsigned flags) {
  return oksim::with_stream(handle, [&](CUstream_st& stream) {
    if (flags == cudaStreamSetCaptureDependencies) stream.capture.last.clear();
    stream.capture.last.insert(stream.capture.last.end(), nodes, nodes + count);
    return stream.capture.graph ? cudaSuccess : cudaErrorIllegalState;
  });
}

// Nodes. `call` issues the node's work to `stream`.

#define OKSIM_NODE(name, call, ...)                                                        \
  cudaError_t cudaGraphAdd##name(cudaGraphNode_t* node, cudaGraph_t graph,                 \
                                 oksim::Nodes dependencies, size_t count, ##__VA_ARGS__) { \
    using namespace oksim;                                                                 \
    [[maybe_unused]] const uintptr_t site = OKSIM_CALLER;                                  \
    return capture_node(node, graph, dependencies, count,                                  \
                        [&](cudaStream_t stream) { return call; });                        \
  }
#define OKSIM_CHANGEABLE_NODE(name, call, Given)                                          \
  OKSIM_NODE(name, call, const Given* p)                                                  \
  cudaError_t cudaGraph##name##SetParams(cudaGraphNode_t node, const Given* p) {          \
    return oksim::replace_work(node, cudaGraphAdd##name, p);                              \
  }                                                                                       \
  cudaError_t cudaGraphExec##name##SetParams(cudaGraphExec_t graph, cudaGraphNode_t node, \
                                             const Given* p) {                            \
    return cudaGraph##name##SetParams(oksim::copy_of(node, graph), p);                    \
  }

OKSIM_CHANGEABLE_NODE(KernelNode,
                      launch_by_pointer(p->func,
                                        {p->gridDim, p->blockDim, p->sharedMemBytes, stream, site},
                                        p->kernelParams),
                      cudaKernelNodeParams)
OKSIM_CHANGEABLE_NODE(MemcpyNode, oksim::copy(box(*p), stream, true, site), cudaMemcpy3DParms)
OKSIM_CHANGEABLE_NODE(MemsetNode,
                      oksim::fill(span_of(p->dst, p->pitch, p->width * p->elementSize, p->height),
                                  p->value, p->elementSize, stream, true, site),
                      cudaMemsetParams)
OKSIM_CHANGEABLE_NODE(HostNode, cudaLaunchHostFunc(stream, p->fn, p->userData), cudaHostNodeParams)
OKSIM_NODE(MemcpyNode1D, oksim::copy(run(to, from, size, kind), stream, true, site), void* to,
           const void* from, size_t size, cudaMemcpyKind kind)
OKSIM_NODE(MemAllocNode, cudaMallocAsync(&p->dptr, p->bytesize, stream), cudaMemAllocNodeParams* p)
OKSIM_NODE(MemFreeNode, cudaFreeAsync(address, stream), void* address)
OKSIM_NODE(EmptyNode, submit(stream, cudaGraphNodeTypeEmpty, [] { return cudaSuccess; }))
OKSIM_NODE(EventRecordNode, cudaEventRecordWithFlags(event, stream, cudaEventRecordExternal),
           cudaEvent_t event)
OKSIM_NODE(EventWaitNode,
           submit(stream, cudaGraphNodeTypeWaitEvent,
                  [=] { return streams.before_current.raise(event->after), cudaSuccess; }),
           cudaEvent_t event)
OKSIM_NODE(ChildGraphNode,
           submit(stream, cudaGraphNodeTypeGraph,
                  [copy = clone_of(child)] { return run_inner_graph(*copy); }),
           cudaGraph_t child)
#undef OKSIM_CHANGEABLE_NODE
#undef OKSIM_NODE

cudaError_t cudaGraphAddNode(cudaGraphNode_t* node, cudaGraph_t graph, oksim::Nodes dependencies,
                             const cudaGraphEdgeData*, size_t count, cudaGraphNodeParams* p) {
  auto add = [&](auto function, auto... given) {
    return function(node, graph, dependencies, count, given...);
  };
  // The second version of each struct begins as the first does.
  switch (p->type) {
    case cudaGraphNodeTypeKernel:
      return add(cudaGraphAddKernelNode, (cudaKernelNodeParams*)&p->kernel);
    case cudaGraphNodeTypeMemcpy:
      return add(cudaGraphAddMemcpyNode, &p->memcpy.copyParams);
    case cudaGraphNodeTypeMemset:
      return add(cudaGraphAddMemsetNode, (cudaMemsetParams*)&p->memset);
    case cudaGraphNodeTypeHost:
      return add(cudaGraphAddHostNode, (cudaHostNodeParams*)&p->host);
    case cudaGraphNodeTypeGraph:
      return add(cudaGraphAddChildGraphNode, p->graph.graph);
    case cudaGraphNodeTypeEmpty:
      return add(cudaGraphAddEmptyNode);
    case cudaGraphNodeTypeWaitEvent:
      return add(cudaGraphAddEventWaitNode, p->eventWait.event);
    case cudaGraphNodeTypeEventRecord:
      return add(cudaGraphAddEventRecordNode, p->eventRecord.event);
    case cudaGraphNodeTypeMemAlloc:
      return add(cudaGraphAddMemAllocNode, (cudaMemAllocNodeParams*)&p->alloc);
    case cudaGraphNodeTypeMemFree:
      return add(cudaGraphAddMemFreeNode, p->free.dptr);
    case cudaGraphNodeTypeConditional:
      return add(oksim::capture_node, [&](cudaStream_t stream) {
        return oksim::submit(stream, p->type, oksim::conditional_work(p->conditional));
      });
    default:
      oksim::fail_unsupported(OKSIM_CALLER,
                              "a kind of graph node that the simulator does not model");
  }
}

cudaError_t cudaGraphConditionalHandleCreate(cudaGraphConditionalHandle* handle, cudaGraph_t graph,
                                             unsigned usual, unsigned flags) {
  unsigned* value = new unsigned(usual);
  if (flags & cudaGraphCondAssignDefault) graph->resets.push_back([=] { *value = usual; });
  return *handle = uintptr_t(value), oksim::status();
}
OKSIM_EXPORT void cudaGraphSetConditional(cudaGraphConditionalHandle handle, unsigned value) {
  *reinterpret_cast<unsigned*>(handle) = value;
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t, oksim::Nodes from, oksim::Nodes to,
                                     const cudaGraphEdgeData*, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i]->dependencies.push_back(from[i]);
  return oksim::status();
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  for (size_t i = 0; nodes && i < *count; ++i)
    nodes[i] = i < graph->nodes.size() ? &graph->nodes[i] : nullptr;
  *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
  return oksim::status();
}
cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  return *type = node->type, oksim::status();
}
