// The part of CNDrv, the driver's API, that a program asks about the device before it launches.
#pragma once
#include <stdint.h>

#include "cnrt.h"

typedef enum { CN_SUCCESS, CN_ERROR_INVALID_VALUE = 100006, CN_OPS_ERROR_NOT_SUPPORTED } CNresult;
typedef uint64_t CNdev;
typedef struct CNcontext_st* CNcontext;
typedef cnrtQueue_t CNqueue;

typedef enum {
  CN_KERNEL_CLASS_BLOCK = cnrtFuncTypeBlock,
  CN_KERNEL_CLASS_UNION = cnrtFuncTypeUnion1,
  CN_KERNEL_CLASS_UNION2 = cnrtFuncTypeUnion2,
  CN_KERNEL_CLASS_UNION4 = cnrtFuncTypeUnion4,
  CN_KERNEL_CLASS_UNION8 = cnrtFuncTypeUnion8,
  CN_KERNEL_CLASS_UNION16 = cnrtFuncTypeUnion16,
} KernelClass;

typedef enum {
  CN_DEVICE_ATTRIBUTE_MAX_CLUSTER_COUNT = cnrtAttrClusterCount,
  CN_DEVICE_ATTRIBUTE_MAX_CORE_COUNT_PER_CLUSTER = cnrtAttrMcorePerCluster,
  CN_DEVICE_ATTRIBUTE_MAX_CLUSTER_COUNT_PER_UNION_TASK = cnrtAttrMaxClusterCountPerUnionTask,
  CN_DEVICE_ATTRIBUTE_MAX_BLOCK_TASK_DIM_X = cnrtAttrMaxDimX,
  CN_DEVICE_ATTRIBUTE_MAX_BLOCK_TASK_DIM_Y = cnrtAttrMaxDimY,
  CN_DEVICE_ATTRIBUTE_MAX_BLOCK_TASK_DIM_Z = cnrtAttrMaxDimZ,
  CN_DEVICE_ATTRIBUTE_MLU_ISA_VERSION = cnrtAttrISAVersion,
  CN_DEVICE_ATTRIBUTE_NRAM_SIZE_PER_CORE = cnrtAttrNramSizePerMcore,
  CN_DEVICE_ATTRIBUTE_WEIGHT_RAM_SIZE_PER_CORE = cnrtAttrWramSizePerMcore,
  CN_DEVICE_ATTRIBUTE_MAX_SHARED_RAM_SIZE_PER_CLUSTER = cnrtAttrSramSizePerMcore,
  CN_DEVICE_ATTRIBUTE_CLUSTER_CLOCK_RATE = cnrtAttrIpuClockRate,
  CN_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = cnrtAttrMemClockRate,
  CN_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = cnrtAttrGmemBusWidth,
  CN_DEVICE_ATTRIBUTE_MAX_L2_CACHE_SIZE = cnrtAttrMaxL2CacheSize,
  CN_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE = cnrtAttrMaxPersistingL2CacheSize,
} CNdevice_attribute;

typedef enum { CN_CTX_CONFIG_VISIBLE_CLUSTER_NUM, CN_CTX_CONFIG_UNION_LIMIT } CNctxConfigParamType;
typedef union {
  uint64_t visibleClusterNumber;
  KernelClass unionLimit;
} CNctxConfigParam;

namespace oksim {

template <class T>
CNresult driver_answer(T* pointer, T value) {
  return pointer ? (*pointer = value, CN_SUCCESS) : CN_ERROR_INVALID_VALUE;
}

inline int device_fact(cnrtDeviceAttr_t attribute) {
  int value = 0;
  return cnrtDeviceGetAttribute(&value, attribute, 0), value;
}

}  // namespace oksim

inline CNresult cnInit(unsigned) { return CN_SUCCESS; }
inline CNresult cnGetLibVersion(int* major, int* minor, int* patch) {
  return *major = 3, *minor = *patch = 0, CN_SUCCESS;
}
inline CNresult cnGetErrorString(CNresult code, const char** text) {
  return oksim::driver_answer(text, cnrtGetErrorStr(cnrtRet_t(code)));
}

inline CNresult cnDeviceGet(CNdev* device, int ordinal) {
  return ordinal ? CN_ERROR_INVALID_VALUE : oksim::driver_answer(device, CNdev(0));
}
inline CNresult cnDeviceGetAttribute(int* value, CNdevice_attribute attribute, CNdev device) {
  return CNresult(cnrtDeviceGetAttribute(value, cnrtDeviceAttr_t(attribute), device));
}
inline CNresult cnDeviceGetName(char* name, int room, CNdev) {
  return snprintf(name, room, OKSIM_ARCH == 372 ? "MLU370" : "MLU590"), CN_SUCCESS;
}

// There is one context, and nothing looks inside it.
inline CNresult cnCtxGetCurrent(CNcontext* context) {
  return oksim::driver_answer(context, CNcontext(1));
}
inline CNresult cnCtxGetDevice(CNdev* device) { return cnDeviceGet(device, 0); }
inline CNresult cnSharedContextAcquire(CNcontext* context, CNdev) {
  return cnCtxGetCurrent(context);
}
inline CNresult cnQueueGetContext(CNqueue, CNcontext* context) { return cnCtxGetCurrent(context); }

inline CNresult cnGetCtxConfigParam(CNcontext, CNctxConfigParamType type, CNctxConfigParam* value) {
  const int widest = oksim::device_fact(cnrtAttrMaxClusterCountPerUnionTask);
  CNctxConfigParam answer{uint64_t(oksim::device_fact(cnrtAttrClusterCount))};
  if (type == CN_CTX_CONFIG_UNION_LIMIT) answer.unionLimit = KernelClass(4 * widest);
  return oksim::driver_answer(value, answer);
}
inline CNresult cnGetCtxMaxParallelUnionTasks(CNcontext, KernelClass type, int* count) {
  return oksim::driver_answer(count, 4 * oksim::device_fact(cnrtAttrClusterCount) / type);
}
