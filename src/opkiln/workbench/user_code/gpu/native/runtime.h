// What the simulator's runtime offers a framework. sim/cuda/native/framework.h defines these.
#pragma once
#include <cstddef>

extern "C" {
void oksim_open_to_host();
void* oksim_allocate(size_t size);
void oksim_free(void* start);
void oksim_set_undefined(void* start, size_t size);
void oksim_set_written(const void* start, size_t size);
}
