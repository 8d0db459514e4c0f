// What nvcc puts before every file.
#pragma once
#include <limits.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#include <new>
#include <utility>

#include "opkiln_sim/api.h"
#include "opkiln_sim/device.h"

// Nanoseconds of the host, standing in for cycles.
inline long long clock64() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}
