// The runtime API for allocations. One that is never freed is a leak.
#pragma once
#include "libc.h"

namespace oksim {

inline cudaError_t allocate(void** address, size_t size, Space space,
                            const char* name = "allocation") {
  if (in_kernel())
    return (*address = allocate_in_kernel(size)) ? cudaSuccess : cudaErrorMemoryAllocation;
  void* start = nullptr;
  cudaError_t error = api_call([&] {
    if (!address) return cudaErrorInvalidValue;
    note("allocation");
    Region* region = size ? memory.allocate(size, space) : nullptr;
    if (!region) return size ? cudaErrorMemoryAllocation : cudaSuccess;
    region->name = name;
    if (options.check && space == Space::kGlobal) region->start_uninitialized();
    if (options.finds_leaks) region->allocated_at = report.frames(0);
    start = reinterpret_cast<void*>(region->start);
    return cudaSuccess;
  });
  if (address) *address = start;
  return error;
}

inline cudaError_t release_now(void* address, uintptr_t site) {
  if (!address || memory.release(uintptr_t(address))) return cudaSuccess;
  return refuse(site,
                format("host code frees %p, which is not the start of a live allocation", address),
                "free each allocation once, by the pointer that it was given as");
}

inline void report_leaks() {
  std::map<std::string, std::pair<size_t, size_t>> leaks;  // allocations and bytes, by call stack
  for (const auto& [start, region] : memory.regions) {
    if (region.allocated_at.empty()) continue;
    auto& [count, bytes] = leaks[region.allocated_at];
    ++count, bytes += region.size;
  }
  for (const auto& [frames, leak] : leaks) {
    const auto [count, bytes] = leak;
    report.add({"leak", kWarning},
               count == 1 ? format("the %zu bytes that are allocated here are never freed", bytes)
                          : format("%zu allocations here, of %zu bytes in all, are never freed",
                                   count, bytes),
               "free them with cudaFree, or cudaFreeHost for pinned memory", frames);
  }
}

// An allocation in a graph has its address from the start, and exists from its node's turn on.
inline cudaError_t begin_life(uintptr_t start, size_t size, bool is_in_graph, uintptr_t site) {
  Region& region = *memory.find(start);
  if (is_in_graph && region.space == Space::kFreed) {
    memory.add(start, size, Space::kGlobal, "allocation of a graph");
    memory.allocated += size;
    if (options.check) region.start_uninitialized();
  }
  streams.current.name = "cudaMallocAsync";
  if (options.check) check_transfer(region, {start, size, size, 1}, true, site);
  return cudaSuccess;
}

inline CUmemPoolHandle_st* const kThePool = reinterpret_cast<CUmemPoolHandle_st*>(1);

}  // namespace oksim

cudaError_t cudaMalloc(void** address, size_t size) {
  return oksim::allocate(address, size, oksim::Space::kGlobal);
}
cudaError_t cudaMallocManaged(void** address, size_t size, unsigned) {
  return oksim::allocate(address, size, oksim::Space::kManaged, "managed allocation");
}
cudaError_t cudaMallocHost(void** address, size_t size) {
  return oksim::allocate(address, size, oksim::Space::kPinned, "pinned allocation");
}
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return cudaMallocHost(address, size);
}

cudaError_t cudaMallocPitch(void** address, size_t* pitch, size_t width, size_t rows) {
  *pitch = (width + 511) / 512 * 512;
  return cudaMalloc(address, *pitch * rows);
}

cudaError_t cudaMalloc3D(cudaPitchedPtr* to, cudaExtent size) {
  to->xsize = size.width, to->ysize = size.height;
  return cudaMallocPitch(&to->ptr, &to->pitch, size.width, size.height * size.depth);
}

// A free waits for the device.
cudaError_t cudaFree(void* address) {
  using namespace oksim;
  const uintptr_t site = OKSIM_CALLER;
  if (in_kernel()) return free_in_kernel(address, site), cudaSuccess;
  return api_call([&] {
    if (address) wait_for(nullptr);
    return release_now(address, site);
  });
}
cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMallocAsync(void** address, size_t size, cudaStream_t handle) {
  using namespace oksim;
  const uintptr_t site = OKSIM_CALLER;
  return with_stream(handle, [&](CUstream_st& stream) {
    if (cudaError_t error = cudaMalloc(address, size); error || !size) return error;
    const uintptr_t start = uintptr_t(*address);
    const bool is_in_graph = stream.capture.graph;
    if (is_in_graph) memory.release(start);
    return submit(handle, cudaGraphNodeTypeMemAlloc,
                  [=] { return begin_life(start, size, is_in_graph, site); });
  });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  using namespace oksim;
  return submit(stream, cudaGraphNodeTypeMemFree, [=, site = OKSIM_CALLER] {
    streams.current.name = "cudaFreeAsync";
    Region* region = memory.find(uintptr_t(address));
    if (options.check && region && region->space != Space::kFreed)
      check_transfer(*region, {region->start, region->size, region->size, 1}, true, site);
    return release_now(address, site);
  });
}

// All pools are one, and it keeps nothing back.
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) {
  return *pool = oksim::kThePool, oksim::status();
}
cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int) {
  return cudaDeviceGetDefaultMemPool(pool, 0);
}
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) {
  return cudaDeviceGetMemPool(pool, 0);
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t) { return oksim::status(); }
cudaError_t cudaMallocFromPoolAsync(void** address, size_t size, cudaMemPool_t,
                                    cudaStream_t stream) {
  return cudaMallocAsync(address, size, stream);
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  using namespace oksim;
  return api_call([&] {
    if (!address || !size) return cudaErrorInvalidValue;
    if (memory.find(uintptr_t(address))) return cudaErrorHostMemoryAlreadyRegistered;
    memory.add(uintptr_t(address), size, Space::kRegistered, "registered host memory");
    return cudaSuccess;
  });
}

cudaError_t cudaHostUnregister(void* address) {
  using namespace oksim;
  return api_call([&] {
    const Region* region = memory.find(uintptr_t(address));
    if (!region || region->space != Space::kRegistered) return cudaErrorHostMemoryNotRegistered;
    memory.regions.erase(region->start);
    return wait_for(nullptr);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  using namespace oksim;
  auto body = [&] {
    const Region* region = memory.find(uintptr_t(address));
    void* pointer = const_cast<void*>(address);
    if (!region || region->space == Space::kFreed) {
      *attributes = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, pointer};
    } else if (region->is_pinned() || region->space == Space::kManaged) {
      *attributes = {region->is_pinned() ? cudaMemoryTypeHost : cudaMemoryTypeManaged, 0, pointer,
                     pointer};
    } else {
      *attributes = {cudaMemoryTypeDevice, 0, pointer, nullptr};
    }
    return cudaSuccess;
  };
  return api_call(body, false);
}

cudaError_t cudaHostGetDevicePointer(void** address, void* host, unsigned) {
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, host);
  return oksim::status((*address = attributes.devicePointer) ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *total = oksim::memory.capacity;
  *available = *total - oksim::memory.allocated;
  return oksim::status();
}

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType attribute, void* value) {
  using namespace oksim;
  if (attribute == cudaGraphMemAttrUsedMemHigh || attribute == cudaGraphMemAttrReservedMemHigh)
    fail_unsupported(OKSIM_CALLER,
                     "a high watermark of graphs' memory, which the simulator does not keep");
  auto body = [&] {
    u64 bytes = 0;
    for (const auto& [start, region] : memory.regions)
      if (region.name == "allocation of a graph") bytes += region.size;
    return *static_cast<u64*>(value) = bytes, cudaSuccess;
  };
  return api_call(body, false);
}
