// CNRT, the host's API. Any C++ compiler can read this header.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "opkiln_sim/cnrt_api.h"

#ifndef OKSIM_ARCH
#define OKSIM_ARCH 592
#endif

inline cnrtRet_t cnrtDeviceGetAttribute(int* value, cnrtDeviceAttr_t attribute, int device) {
  return oksim::device_attribute(value, attribute, device, OKSIM_ARCH);
}

namespace oksim {

inline void require_success(int code, const char* call, const char* file, int line) {
  if (code == cnrtSuccess) return;
  fprintf(stderr, "%s:%d: %s failed with %d (%s)\n", file, line, call, code,
          cnrtGetErrorStr(cnrtRet_t(code)));
  exit(1);
}

}  // namespace oksim

// A program's own definition replaces this one.
#define CNRT_CHECK(call) oksim::require_success(call, #call, __FILE__, __LINE__)
