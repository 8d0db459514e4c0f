// What PyTorch asks of a device apart from operators: memory, streams, events and generators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <chrono>
#include <cstring>
#include <mutex>
#include <set>

#include "runtime.h"

namespace opkiln {

const c10::Device kDevice(c10::kCUDA, 0);
inline at::Generator& default_generator = *new at::Generator;
inline std::atomic<int64_t> allocated_bytes, peak_bytes;

struct DeviceAllocator : c10::Allocator {
  struct Block {
    void* start;
    size_t size;
  };
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, kDevice};
    void* start = oksim_allocate(size);
    TORCH_CHECK_WITH(OutOfMemoryError, start, "CUDA out of memory. Tried to allocate ", size,
                     " bytes, and the simulated GPU has half of this machine's memory.");
    peak_bytes = std::max<int64_t>(peak_bytes, allocated_bytes += size);
    return {start, new Block{start, size}, release, kDevice};
  }
  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    allocated_bytes -= block->size;
    oksim_free(block->start);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    oksim_open_to_host();
    memcpy(to, from, size);
  }
};
inline DeviceAllocator& device_allocator = *new DeviceAllocator;

// Pinned memory is ordinary memory whose address is remembered.
struct PinnedAllocator : c10::Allocator {
  static inline std::mutex mutex;
  static inline std::set<const void*>& live = *new std::set<const void*>;

  c10::DataPtr allocate(size_t size) override {
    void* start = c10::alloc_cpu(size);
    std::lock_guard lock(mutex);
    live.insert(start);
    return {start, start, release, c10::kCPU};
  }
  static void release(void* start) {
    std::lock_guard lock(mutex);
    live.erase(start);
    c10::free_cpu(start);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

// Work runs when it is issued, so no stream or event ever has to wait. An event holds a time.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Time = std::chrono::steady_clock::time_point;
  static inline thread_local c10::StreamId current_stream = 0;
  static inline std::atomic<c10::StreamId> num_streams = 0;
  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, kDevice, id);
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal: there is no ", device,
                ", since one GPU is simulated");
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return setDevice(device), kDevice;
  }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override { oksim_open_to_host(); }

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(++num_streams); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    return stream(++num_streams);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { oksim_open_to_host(); }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Time;
    *static_cast<Time*>(*event) = std::chrono::steady_clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Time*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { oksim_open_to_host(); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    using Milliseconds = std::chrono::duration<double, std::milli>;
    return Milliseconds(*static_cast<Time*>(end) - *static_cast<Time*>(start)).count();
  }
};

// The base class says that there is no cuDNN, so PyTorch chooses kernels that the CPU has too.
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex current_device() const override { return 0; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void*) const override { return kDevice; }
  void deviceSynchronize(c10::DeviceIndex) const override { oksim_open_to_host(); }
  double batchnormMinEpsilonCuDNN() const override { return 0; }

  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* start) const override {
    std::lock_guard lock(PinnedAllocator::mutex);
    return PinnedAllocator::live.count(start);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator;
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

}  // namespace opkiln
