// Launch a kernel whose arguments arrive as bytes, laid out as C lays out a struct.
#pragma once
#include "device.h"

namespace oksim {

template <class Value>
Value take(const char* bytes, size_t& offset) {
  offset = (offset + alignof(Value) - 1) / alignof(Value) * alignof(Value) + sizeof(Value);
  alignas(Value) char copy[sizeof(Value)];
  __builtin_memcpy(copy, bytes + offset - sizeof(Value), sizeof(Value));
  return *reinterpret_cast<Value*>(copy);
}

template <class... Parameters>
constexpr size_t packed_bytes(void (*)(Parameters...)) {
  size_t size = 0;
  ((size = (size + alignof(Parameters) - 1) / alignof(Parameters) * alignof(Parameters) +
           sizeof(Parameters)),
   ...);
  return size;
}

// `shape` is the grid, the block, the bytes of dynamic shared memory and the blocks of a cluster.
template <class... Parameters>
void launch_packed(void (*kernel)(Parameters...), const unsigned* shape, const char* bytes) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  size_t offset = 0;
  if (shape[6]) set_shared_limit(reinterpret_cast<const void*>(kernel), shape[6]);
  configure({shape[0], shape[1], shape[2]}, {shape[3], shape[4], shape[5]}, shape[6]);
  if (shape[7] > 1) configure_cluster(shape[7]);
  Call{kernel, take<Parameters>(bytes, offset)...};  // braces evaluate from left to right
}

}  // namespace oksim

#define OKSIM_ENTRY(...)                                                                    \
  extern "C" __attribute__((visibility("default"))) const size_t oksim_entry_bytes =        \
      oksim::packed_bytes(__VA_ARGS__);                                                     \
  extern "C" __attribute__((visibility("default"))) void oksim_entry(const unsigned* shape, \
                                                                     const char* bytes) {   \
    oksim::launch_packed(__VA_ARGS__, shape, bytes);                                        \
  }
