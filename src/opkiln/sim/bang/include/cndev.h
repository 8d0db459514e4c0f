// The part of CNDev, the management library, from which benchmarks take the device's peaks. The
// answers are the numbers of the simulator's model.
#pragma once
#include "cn_api.h"

typedef enum { CNDEV_SUCCESS, CNDEV_ERROR_INVALID_DEVICE_ID = 5 } cndevRet_t;
enum { CNDEV_VERSION_5 = 5, CNDEV_VERSION_6 };

typedef struct {
  int version;
  uint32_t dataWidth, bandWidth, bandWidthDecimal;  // bits, then GB/s before and after the point
} cndevDDRInfo_t;

typedef struct {
  int version;
  uint64_t fp16Vector, fp32Vector;  // operations of one core in a cycle
} cndevDeviceMaxPerformance_t;

inline cndevRet_t cndevInit(int) { return CNDEV_SUCCESS; }
inline cndevRet_t cndevRelease() { return CNDEV_SUCCESS; }
inline const char* cndevGetErrorString(cndevRet_t code) {
  return cnrtGetErrorStr(code ? cnrtErrorDeviceInvalid : cnrtSuccess);
}

inline cndevRet_t cndevGetDDRInfo(cndevDDRInfo_t* info, int device) {
  const int bits = oksim::device_fact(cnrtAttrGmemBusWidth);
  const long long tenths = 2ll * oksim::device_fact(cnrtAttrMemClockRate) * bits / 800000;
  *info = {info->version, uint32_t(bits), uint32_t(tenths / 10), uint32_t(tenths % 10)};
  return device ? CNDEV_ERROR_INVALID_DEVICE_ID : CNDEV_SUCCESS;
}

inline cndevRet_t cndevGetDeviceMaxPerformance(cndevDeviceMaxPerformance_t* peaks, int device) {
  *peaks = {peaks->version, 512, 256};
  return device ? CNDEV_ERROR_INVALID_DEVICE_ID : CNDEV_SUCCESS;
}
