// The runtime API for memory.
#pragma once
#include "opkiln_sim/api.h"
#include "launches.h"

namespace oksim {

// Every call that needs the device goes through here.
template <class Body>
cudaError_t api_call(Body body) {
  std::lock_guard lock(device_lock);
  cudaError_t error = sticky_error ? sticky_error : body();
  return error ? last_error = error : error;
}

// A call that waits for the device, and so lets its output through.
template <class Body>
cudaError_t waiting_call(Body body) {
  std::lock_guard lock(device_lock);
  if (!device_output.empty()) flush_output();
  return api_call(body);
}

inline cudaError_t refuse(uintptr_t site, const std::string& message, const char* hint) {
  Finding finding{"out-of-bounds", kError, site};
  if (options.check && report.is_new(finding)) report.add(finding, message, hint);
  return cudaErrorInvalidValue;
}

inline cudaError_t allocate(void** address, size_t size, Space space) {
  return api_call([&] {
    if (!address) return cudaErrorInvalidValue;
    note("allocation");
    Region* region = size ? memory.allocate(size, space) : nullptr;
    if (region && options.check && space == Space::kGlobal) region->start_uninitialized();
    *address = region ? reinterpret_cast<void*>(region->start) : nullptr;
    return region || !size ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

inline cudaError_t release(void* address, uintptr_t site) {
  return waiting_call([&] {
    if (!address || memory.release(uintptr_t(address))) return cudaSuccess;
    return refuse(
        site, format("host code frees %p, which is not the start of a live allocation", address),
        "free each allocation once, by the pointer that it was given as");
  });
}

// One side of a copy or a fill. `region` is null for ordinary host memory.
struct Operand {
  uintptr_t address;
  Region* region = memory.find(address);

  explicit Operand(const void* pointer) : address(uintptr_t(pointer)) {}

  cudaError_t validate(size_t size, bool said_device, const char* verb, uintptr_t site) const {
    bool in_arena = address - memory.arena < 2 * memory.half_arena;
    auto what = [&] { return verb + place(address, size); };
    if (!address)
      return refuse(site, what() + ", a null pointer", "check that the allocation succeeded");
    if (region ? !region->holds(address, size) || region->space == Space::kFreed : in_arena)
      return refuse(site, what(), "sizes are in bytes, and must fit a live allocation");
    if (said_device && !region)
      return refuse(site, what() + ", which is not device memory",
                    "check the direction; the destination comes first");
    return cudaSuccess;
  }
};

// Whether each byte holds a value travels with a copy. One that leaves for the host unset earns a
// warning.
inline void copy_written(const Operand& to, const Operand& from, size_t size, uintptr_t site) {
  size_t set = from.region ? from.region->first_unwritten(from.address, size) - from.address : size;
  if (to.region && to.region->written) {
    to.region->set_written(to.address, set);
    for (size_t i = set; i < size; ++i)
      to.region->set_written(to.address + i, 1, from.region->is_written(from.address + i));
  } else if (Finding finding{"uninitialized", kWarning, site};
             set < size && report.is_new(finding)) {
    report.add(finding,
               "the copy reads memory that nothing has written, first " +
                   place(from.address + set, 1, *from.region),
               "check that the kernel ran and covered all of its output");
  }
}

inline cudaError_t copy_rows(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                             size_t width, size_t rows, cudaMemcpyKind kind, uintptr_t site) {
  return waiting_call([&] {
    if (kind < cudaMemcpyHostToHost || kind > cudaMemcpyDefault)
      return cudaErrorInvalidMemcpyDirection;
    if (width > to_pitch || width > from_pitch) return cudaErrorInvalidPitchValue;
    bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    if (kind == cudaMemcpyDeviceToHost) note("download");
    for (size_t row = 0; width && row < rows; ++row) {
      Operand target(static_cast<char*>(to) + row * to_pitch),
          source(static_cast<const char*>(from) + row * from_pitch);
      // A GPU's driver sees for itself that a "host" pointer is the device's, so that alone is no
      // error.
      if (auto error = target.validate(width, to_device, "the copy writes ", site)) return error;
      if (auto error = source.validate(width, from_device, "the copy reads ", site)) return error;
      memmove(reinterpret_cast<void*>(target.address), reinterpret_cast<void*>(source.address),
              width);
      copy_written(target, source, width, site);
    }
    return cudaSuccess;
  });
}

inline cudaError_t fill_rows(void* to, size_t pitch, int byte, size_t width, size_t rows,
                             uintptr_t site) {
  return api_call([&] {
    for (size_t row = 0; width && row < rows; ++row) {
      Operand target(static_cast<char*>(to) + row * pitch);
      if (auto error = target.validate(width, true, "the fill writes ", site)) return error;
      memset(reinterpret_cast<void*>(target.address), byte, width);
      target.region->set_written(target.address, width);
    }
    return cudaSuccess;
  });
}

cudaError_t find_symbol(const void* symbol, void** address, size_t* size) {
  return api_call([&] {
    const Region* region = memory.find(uintptr_t(symbol));
    if (!region || region->space != Space::kVariable) {
      refuse(0, format("%p is not a __device__ or __constant__ variable", symbol),
             "pass the variable itself, not its address or name");
      return cudaErrorInvalidSymbol;
    }
    if (address) *address = const_cast<void*>(symbol);
    if (size) *size = region->size;
    return cudaSuccess;
  });
}

}  // namespace oksim

cudaError_t cudaMalloc(void** address, size_t size) {
  return oksim::allocate(address, size, oksim::Space::kGlobal);
}
cudaError_t cudaMallocManaged(void** address, size_t size, unsigned) {
  return oksim::allocate(address, size, oksim::Space::kHostVisible);
}
cudaError_t cudaFree(void* address) { return oksim::release(address, OKSIM_CALLER); }

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t width, size_t rows, cudaMemcpyKind kind) {
  return oksim::copy_rows(to, to_pitch, from, from_pitch, width, rows, kind, OKSIM_CALLER);
}

cudaError_t cudaMemset2D(void* to, size_t pitch, int byte, size_t width, size_t rows) {
  return oksim::fill_rows(to, pitch, byte, width, rows, OKSIM_CALLER);
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return oksim::api_call([&] {
    *total = oksim::memory.capacity;
    *available = *total - oksim::memory.allocated;
    return cudaSuccess;
  });
}
