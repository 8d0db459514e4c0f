// Streams, and the order between operations: launches, copies, fills and library calls.
//
// An operation runs at the moment it is issued, which is one of the orders that streams allow. The
// checker still knows which ones a GPU could overlap. Each stream numbers its operations in its own
// *lane* of a vector clock, and the host has a clock of what it has waited for.
#pragma once
#include <deque>
#include <functional>
#include <optional>
#include <set>

#include "journal.h"

namespace oksim {

// What an operation does. It is kept, and run again, if a graph captures it.
using Work = std::function<cudaError_t()>;

struct Operation {
  u32 lane, number;
  const char* name;  // of a kernel, or such as "the copy"

  bool is_in(const Clock& clock) const { return number <= clock.time(lane); }
};

// While a stream is captured, its work becomes nodes of `graph`, each after the `last` ones.
struct Capture {
  cudaGraph_t graph = nullptr;
  std::vector<cudaGraphNode_t> last;
};

inline u32 new_lane() {
  static u32 lanes = 0;
  return lanes++;
}

}  // namespace oksim

struct CUstream_st {
  unsigned flags = cudaStreamDefault;
  int priority = 0;
  oksim::u32 lane = oksim::new_lane();
  oksim::Clock after;  // what its next operation follows
  oksim::Capture capture;
};

namespace oksim {

class Streams {
 public:
  CUstream_st legacy;
  std::set<cudaStream_t> created;
  bool may_overlap = false;  // There has been a second stream, or a graph.

  Clock waited_for;  // by the host
  Operation current{};
  Clock before_current;

  // Returns null if the handle names no stream.
  cudaStream_t find(cudaStream_t handle) {
    if (handle == nullptr || handle == cudaStreamLegacy) return &legacy;
    static thread_local cudaStream_t own;
    if (handle == cudaStreamPerThread) return own ? own : own = create(cudaStreamDefault);
    return created.count(handle) ? handle : nullptr;
  }

  cudaStream_t create(unsigned flags, int priority = 0) {
    may_overlap = true;
    cudaStream_t stream = *created.insert(new CUstream_st{flags, priority}).first;
    if (!spare_lanes_.empty()) stream->lane = spare_lanes_.back(), spare_lanes_.pop_back();
    return stream;
  }

  void destroy(cudaStream_t stream) {
    if (!(stream->flags & cudaStreamNonBlocking)) legacy.after.raise(stream->after);
    if (issued_.time(stream->lane) <= waited_for.time(stream->lane))
      spare_lanes_.push_back(stream->lane);
    created.erase(stream);
    delete stream;
  }

  // Returns what work that is issued to the stream now would follow. The legacy stream and the
  // streams that are not non-blocking wait for each other.
  Clock& catch_up(CUstream_st& stream) {
    stream.after.raise(waited_for);
    if (&stream != &legacy && !(stream.flags & cudaStreamNonBlocking))
      stream.after.raise(legacy.after);
    if (&stream == &legacy)
      for (cudaStream_t other : created)
        if (!(other->flags & cudaStreamNonBlocking)) legacy.after.raise(other->after);
    return stream.after;
  }

  // Makes the lane's next operation the current one, and adds it to `after`.
  void begin(u32 lane, Clock& after) {
    current = {lane, issued_.time(lane) + 1, ""};
    issued_.raise(lane, current.number);
    after.raise(lane, current.number);
    before_current = after;
  }

  void wait_for_everything() { waited_for = issued_; }

 private:
  Clock issued_;
  std::vector<u32> spare_lanes_;
};

inline Streams& streams = *new Streams;

// The checker's memory of the operations that the host has not waited for. A kernel's accesses are
// in the shadow, under its stamps. Any other operation has a span.
class Unfinished {
 public:
  struct Kernel : Operation {
    u64 first_stamp;
  };
  struct Transfer : Operation {
    Span span;
    bool writes;
    uintptr_t site;
  };
  std::deque<Kernel> kernels;
  std::deque<Transfer> transfers;

  void forget_finished() {
    auto is_finished = [](const Operation& each) { return each.is_in(streams.waited_for); };
    while (!kernels.empty() && is_finished(kernels.front())) kernels.pop_front();
    transfers.erase(std::remove_if(transfers.begin(), transfers.end(), is_finished),
                    transfers.end());
  }

  void add(const Transfer& transfer) {
    auto same = std::find_if(transfers.begin(), transfers.end(), [&](const Transfer& old) {
      return old.lane == transfer.lane && old.writes == transfer.writes &&
             !memcmp(&old.span, &transfer.span, sizeof(Span));
    });
    if (same != transfers.end()) transfers.erase(same);
    if (transfers.size() == kMostTransfers) transfers.pop_front();
    transfers.push_back(transfer);
  }

  // Records older than this belong to kernels that have finished.
  u64 oldest_stamp() const { return kernels.empty() ? ~0ull : kernels.front().first_stamp; }

  // Returns the kernel that made a record, unless `known` has it.
  const Kernel* maker_of(Record record, const Clock& known) const {
    auto after = std::partition_point(kernels.begin(), kernels.end(), [&](const Kernel& kernel) {
      return kernel.first_stamp <= record.stamp;
    });
    return after == kernels.begin() || after[-1].is_in(known) ? nullptr : &after[-1];
  }

 private:
  static constexpr size_t kMostTransfers = 256;
};

inline Unfinished& unfinished = *new Unfinished;

inline std::string in_another_stream(const Operation& other, bool writes) {
  return format(" that %s %s at {other} in another stream, and nothing orders the two", other.name,
                writes ? "writes" : "reads");
}

inline constexpr char kOrderStreams[] =
    "record an event after the first and make the other stream wait for it, or use one stream";

}  // namespace oksim
