// The host's way in to one kernel, which takes one struct. `shape` is a plan's eight numbers.
#pragma once
#include <bang.h>
#include <string.h>

template <class Parameter>
Parameter parameter_of(void (*kernel)(Parameter));

#define OK_EXPORT extern "C" __attribute__((visibility("default")))
#define OK_ENTRY(...)                                                       \
  using EntryParameter = decltype(parameter_of(__VA_ARGS__));               \
  OK_EXPORT const size_t oksim_entry_bytes = sizeof(EntryParameter);        \
  OK_EXPORT void oksim_entry(const unsigned* shape, const char* bytes) {    \
    EntryParameter parameter;                                               \
    memcpy(&parameter, bytes, sizeof parameter);                            \
    cnrtDim3_t dim = {shape[0], shape[1], shape[2]};                        \
    __VA_ARGS__<<<dim, cnrtFunctionType_t(shape[7]), nullptr>>>(parameter); \
  }
