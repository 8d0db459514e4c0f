// The runtime API for copies and fills, of plain memory, symbols and arrays.
#pragma once
#include "api_memory.h"

// An array is pitched memory here.
struct cudaArray {
  cudaChannelFormatDesc format;
  cudaExtent size;  // in elements; a height or depth of 0 means that it lacks the dimension
  unsigned flags;
  char* data;

  size_t element_bytes() const { return (format.x + format.y + format.z + format.w) / 8; }
  size_t pitch() const { return size.width * element_bytes(); }
  size_t rows() const { return std::max<size_t>(size.height, 1); }
  char* at(size_t byte, size_t row) const { return data + row * pitch() + byte; }
};

namespace oksim {

// Whether each byte holds a value travels with a copy. One that leaves for the host unset earns a
// warning.
inline void copy_written(Region* to, uintptr_t target, const Region* from, uintptr_t source,
                         size_t size, uintptr_t site) {
  size_t set = from ? from->first_unwritten(source, size) - source : size;
  if (to && to->written) {
    to->set_written(target, set);
    for (size_t i = set; i < size; ++i)
      to->set_written(target + i, 1, from->is_written(source + i));
  } else if (Finding finding{"uninitialized", kWarning, site};
             set < size && report.is_new(finding)) {
    report.add(
        finding,
        "the copy reads memory that nothing has written, first " + place(source + set, 1, *from),
        "check that the kernel ran and covered all of its output");
  }
}

inline Span span_of(const void* start, size_t pitch, size_t width, size_t rows) {
  return {uintptr_t(start), pitch, width, rows};
}

inline cudaError_t copy_now(const Span& to, const Span& from, cudaMemcpyKind kind, uintptr_t site) {
  if (!to.bytes()) return cudaSuccess;
  streams.current.name = "the copy";
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  // A device pointer on the "host" side is no error, since a GPU's driver recognises it.
  Region *target, *source;
  if (cudaError_t error = use_span(to, true, to_device, site, target)) return error;
  if (cudaError_t error = use_span(from, false, from_device, site, source)) return error;
  const double bytes = to.width * to.rows;
  if (target && source && !target->is_pinned() && !source->is_pinned()) {
    timeline.add_traffic(2 * bytes);
  } else {
    timeline.add_transfer(bytes, target && source);
  }
  for (size_t row = 0; row < to.rows; ++row) {
    const uintptr_t into = to.start + row * to.pitch, out_of = from.start + row * from.pitch;
    memmove(reinterpret_cast<void*>(into), reinterpret_cast<void*>(out_of), to.width);
    copy_written(target, into, source, out_of, to.width, site);
  }
  return cudaSuccess;
}

// `slices` of the two spans lie the given numbers of bytes apart.
struct Copy {
  Span to, from;
  cudaMemcpyKind kind;
  size_t slices = 1, to_slice = 0, from_slice = 0;
};

// A synchronous copy waits unless it stays on the device. An asynchronous one waits if it ends in
// pageable memory.
inline cudaError_t copy(const Copy& c, cudaStream_t stream, bool is_async, uintptr_t site) {
  return api_call([&] {
    if (c.kind < cudaMemcpyHostToHost || c.kind > cudaMemcpyDefault)
      return cudaErrorInvalidMemcpyDirection;
    if (c.to.width > c.to.pitch || c.from.width > c.from.pitch) return cudaErrorInvalidPitchValue;
    if (c.kind == cudaMemcpyDeviceToHost) note("download"), budget.before_download();
    const Region *to = memory.find(c.to.start), *from = memory.find(c.from.start);
    auto is_on_device = [](const Region* region) { return region && !region->is_host_visible(); };
    auto work = [=] {
      for (Copy each = c; each.slices--;
           each.to.start += c.to_slice, each.from.start += c.from_slice)
        if (cudaError_t error = copy_now(each.to, each.from, c.kind, site)) return error;
      return cudaSuccess;
    };
    return submit(stream, cudaGraphNodeTypeMemcpy, work,
                  is_async ? !to : !is_on_device(to) || !is_on_device(from));
  });
}

inline Copy rows(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                 size_t count, cudaMemcpyKind kind) {
  return {span_of(to, to_pitch, width, count), span_of(from, from_pitch, width, count), kind};
}
inline Copy run(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return rows(to, size, from, size, size, 1, kind);
}

// Where an array takes part, widths and x positions on its side count elements, and not bytes.
inline Copy box(const cudaMemcpy3DParms& p) {
  const cudaArray* array = p.srcArray ? p.srcArray : p.dstArray;
  const size_t width = p.extent.width * (array ? array->element_bytes() : 1);
  auto side = [&](const cudaArray* own, const cudaPitchedPtr& plain, cudaPos at, size_t& slice) {
    const size_t pitch = own ? own->pitch() : plain.pitch;
    slice = pitch * (own ? own->rows() : plain.ysize);
    const char* start =
        own ? own->data + at.x * own->element_bytes() : static_cast<char*>(plain.ptr) + at.x;
    return span_of(start + at.z * slice + at.y * pitch, pitch, width, p.extent.height);
  };
  Copy c{{}, {}, p.kind, p.extent.depth};
  c.to = side(p.dstArray, p.dstPtr, p.dstPos, c.to_slice);
  c.from = side(p.srcArray, p.srcPtr, p.srcPos, c.from_slice);
  return c;
}

// Fills with an element of 1, 2 or 4 bytes. The host waits only for memory that it can see.
inline cudaError_t fill(const Span& to, u32 value, size_t element_bytes, cudaStream_t stream,
                        bool is_async, uintptr_t site) {
  auto work = [=] {
    streams.current.name = "the fill";
    Region* region;
    if (!to.bytes()) return cudaSuccess;
    if (cudaError_t error = use_span(to, true, true, site, region)) return error;
    timeline.add_traffic(to.width * to.rows);
    for (size_t row = 0; row < to.rows; ++row) {
      char* start = reinterpret_cast<char*>(to.start + row * to.pitch);
      if (element_bytes == 1) memset(start, value, to.width);
      for (size_t at = 0; element_bytes > 1 && at < to.width; at += element_bytes)
        memcpy(start + at, &value, element_bytes);
      region->set_written(uintptr_t(start), to.width);
    }
    return cudaSuccess;
  };
  return api_call([&] {
    const Region* region = memory.find(to.start);
    return submit(stream, cudaGraphNodeTypeMemset, work,
                  !is_async && region && region->is_host_visible());
  });
}

inline cudaError_t find_symbol(const void* symbol, size_t* size, uintptr_t site) {
  auto body = [&] {
    const Region* region = memory.find(uintptr_t(symbol));
    if (region && region->space == Space::kVariable) return *size = region->size, cudaSuccess;
    refuse(site, format("%p is not a __device__ or __constant__ variable", symbol),
           "pass the variable itself, not its address or name");
    return cudaErrorInvalidSymbol;
  };
  return api_call(body, false);
}

inline cudaError_t copy_symbol(const void* symbol, const Copy& c, cudaStream_t stream,
                               bool is_async, uintptr_t site) {
  size_t size;
  cudaError_t error = find_symbol(symbol, &size, site);
  return error ? error : copy(c, stream, is_async, site);
}

inline char* plus(const void* symbol, size_t offset) {
  return static_cast<char*>(const_cast<void*>(symbol)) + offset;
}

}  // namespace oksim

// Defines a call and its asynchronous twin. `action` may use `stream`, `is_async` and `site`.
#define OKSIM_TWINS(name, action, ...)                                                     \
  cudaError_t name(__VA_ARGS__) {                                                          \
    using namespace oksim;                                                                 \
    const auto [stream, is_async, site] = std::tuple(cudaStream_t(), false, OKSIM_CALLER); \
    return action;                                                                         \
  }                                                                                        \
  cudaError_t name##Async(__VA_ARGS__, cudaStream_t stream) {                              \
    using namespace oksim;                                                                 \
    const auto [is_async, site] = std::tuple(true, OKSIM_CALLER);                          \
    return action;                                                                         \
  }
#define OKSIM_COPY(name, what, ...) \
  OKSIM_TWINS(name, oksim::copy(what, stream, is_async, site), __VA_ARGS__, cudaMemcpyKind kind)
#define OKSIM_FILL(name, span, ...) \
  OKSIM_TWINS(name, oksim::fill(span, byte, 1, stream, is_async, site), __VA_ARGS__)

OKSIM_COPY(cudaMemcpy, run(to, from, size, kind), void* to, const void* from, size_t size)
OKSIM_COPY(cudaMemcpy2D, rows(to, to_pitch, from, from_pitch, width, count, kind), void* to,
           size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t count)
OKSIM_COPY(cudaMemcpyToArray, run(to->at(x, y), from, size, kind), cudaArray_t to, size_t x,
           size_t y, const void* from, size_t size)
OKSIM_COPY(cudaMemcpyFromArray, run(to, from->at(x, y), size, kind), void* to,
           cudaArray_const_t from, size_t x, size_t y, size_t size)
OKSIM_COPY(cudaMemcpy2DToArray, rows(to->at(x, y), to->pitch(), from, pitch, width, count, kind),
           cudaArray_t to, size_t x, size_t y, const void* from, size_t pitch, size_t width,
           size_t count)
OKSIM_COPY(cudaMemcpy2DFromArray,
           rows(to, pitch, from->at(x, y), from->pitch(), width, count, kind), void* to,
           size_t pitch, cudaArray_const_t from, size_t x, size_t y, size_t width, size_t count)
OKSIM_TWINS(cudaMemcpy3D, oksim::copy(box(*given), stream, is_async, site),
            const cudaMemcpy3DParms* given)
OKSIM_TWINS(cudaMemcpyToSymbol,
            copy_symbol(symbol, run(plus(symbol, offset), from, size, kind), stream, is_async,
                        site),
            const void* symbol, const void* from, size_t size, size_t offset, cudaMemcpyKind kind)
OKSIM_TWINS(cudaMemcpyFromSymbol,
            copy_symbol(symbol, run(to, plus(symbol, offset), size, kind), stream, is_async, site),
            void* to, const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind)
OKSIM_FILL(cudaMemset, span_of(to, size, size, 1), void* to, int byte, size_t size)
OKSIM_FILL(cudaMemset2D, span_of(to, pitch, width, count), void* to, size_t pitch, int byte,
           size_t width, size_t count)
#undef OKSIM_FILL
#undef OKSIM_COPY
#undef OKSIM_TWINS

cudaError_t cudaMemset3DAsync(cudaPitchedPtr to, int byte, cudaExtent size, cudaStream_t stream) {
  for (size_t slice = 0; slice < size.depth; ++slice)
    if (cudaError_t error = cudaMemset2DAsync(oksim::plus(to.ptr, slice * to.pitch * to.ysize),
                                              to.pitch, byte, size.width, size.height, stream))
      return error;
  return oksim::status();
}
cudaError_t cudaMemset3D(cudaPitchedPtr to, int byte, cudaExtent size) {
  return cudaMemset3DAsync(to, byte, size, nullptr);
}

cudaError_t cudaGetSymbolSize(size_t* size, const void* symbol) {
  return oksim::find_symbol(symbol, size, OKSIM_CALLER);
}
cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) {
  size_t size;
  *address = oksim::plus(symbol, 0);
  return oksim::find_symbol(symbol, &size, OKSIM_CALLER);
}

cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w,
                                            cudaChannelFormatKind kind) {
  return {x, y, z, w, kind};
}

cudaError_t cudaMalloc3DArray(cudaArray_t* to, const cudaChannelFormatDesc* format, cudaExtent size,
                              unsigned flags) {
  cudaArray array{*format, size, flags};
  if (!size.width || !array.element_bytes()) return oksim::status(cudaErrorInvalidValue);
  const size_t bytes = array.pitch() * array.rows() * std::max<size_t>(size.depth, 1);
  cudaError_t error =
      oksim::allocate(reinterpret_cast<void**>(&array.data), bytes, oksim::Space::kGlobal, "array");
  *to = error ? nullptr : new cudaArray(array);
  return error;
}
cudaError_t cudaMallocArray(cudaArray_t* to, const cudaChannelFormatDesc* format, size_t width,
                            size_t height, unsigned flags) {
  return cudaMalloc3DArray(to, format, {width, height, 0}, flags);
}
// The description stays, so that a later use is found as one of freed memory.
cudaError_t cudaFreeArray(cudaArray_t array) { return cudaFree(array ? array->data : nullptr); }
cudaError_t cudaGetChannelDesc(cudaChannelFormatDesc* format, cudaArray_const_t array) {
  return *format = array->format, oksim::status();
}
