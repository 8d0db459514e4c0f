// The types and functions of CNRT, the host's API.
#pragma once
#include <stddef.h>

typedef enum {
  cnrtSuccess = 0,
  cnrtErrorNoDevice = 100004,
  cnrtErrorDeviceInvalid = 100005,
  cnrtErrorArgsInvalid = 100006,
  cnrtErrorNoMem = 100100,
  cnrtErrorMemcpyDirectionInvalid = 632013,
  cnrtErrorCndrvFuncCall = 632015,
  CNRT_RET_SUCCESS = cnrtSuccess,
} cnrtRet_t;

typedef enum {
  cnrtFuncTypeBlock = 1,
  cnrtFuncTypeUnion1 = 4,
  cnrtFuncTypeUnion2 = 8,
  cnrtFuncTypeUnion4 = 16,
  cnrtFuncTypeUnion8 = 32,
  cnrtFuncTypeUnion16 = 64,
  cnrtFuncTypeMutable = -1,
  CNRT_FUNC_TYPE_BLOCK = 1,
  CNRT_FUNC_TYPE_UNION1 = 4,
  CNRT_FUNC_TYPE_UNION2 = 8,
  CNRT_FUNC_TYPE_UNION4 = 16,
  CNRT_FUNC_TYPE_UNION8 = 32,
  CNRT_FUNC_TYPE_UNION16 = 64,
} cnrtFunctionType_t;

typedef enum {
  cnrtMemcpyHostToDev,
  cnrtMemcpyDevToDev,
  cnrtMemcpyDevToHost,
  cnrtMemcpyHostToHost,
  cnrtMemcpyNoDirection = 5,  // The addresses tell.
  CNRT_MEM_TRANS_DIR_HOST2DEV = cnrtMemcpyHostToDev,
  CNRT_MEM_TRANS_DIR_DEV2DEV = cnrtMemcpyDevToDev,
  CNRT_MEM_TRANS_DIR_DEV2HOST = cnrtMemcpyDevToHost,
} cnrtMemTransDir_t;

typedef enum {
  cnrtAttrClusterCount,
  cnrtAttrMcorePerCluster,
  cnrtAttrMaxClusterCountPerUnionTask,
  cnrtAttrMaxDimX,
  cnrtAttrMaxDimY,
  cnrtAttrMaxDimZ,
  cnrtAttrISAVersion,
  cnrtAttrNramSizePerMcore,
  cnrtAttrWramSizePerMcore,
  cnrtAttrSramSizePerMcore,
  cnrtAttrMaxClusterPerUnionLimitTask,
  cnrtAttrIpuClockRate,
  cnrtAttrMemClockRate,
  cnrtAttrGmemBusWidth,
  cnrtAttrMaxL2CacheSize,
  cnrtAttrMaxPersistingL2CacheSize,
} cnrtDeviceAttr_t;

typedef enum { cnrtMemTypeUnregistered, cnrtMemTypeHost, cnrtMemTypeDevice } cnrtMemType_t;
typedef struct {
  cnrtMemType_t type;
  int device;
  size_t size;
  void *devicePointer, *hostPointer;
} cnrtPointerAttributes_t;

// clang-format off
typedef enum {
  cnrtFloat, cnrtHalf, cnrtBfloat, cnrtChar, cnrtUchar, cnrtShort, cnrtUshort, cnrtInt, cnrtUint,
} cnrtDataType_V2_t;
typedef enum {  // as CNRT spelled them before version 6
  CNRT_INVALID, CNRT_FLOAT16 = 0x12, CNRT_FLOAT32, CNRT_FLOAT64,
  CNRT_INT8 = 0x21, CNRT_INT16, CNRT_INT32, CNRT_INT64,
  CNRT_UINT8 = 0x31, CNRT_UINT16, CNRT_UINT32, CNRT_BOOL = 0x61,
} cnrtDataType_t;
typedef enum {
  cnrtRounding_rn, cnrtRounding_rz, cnrtRounding_rd, cnrtRounding_ru, cnrtRounding_ro,
  cnrtRounding_rm,
} cnrtRoundingMode_t;
// clang-format on
typedef struct cnrtQuantizedParam* cnrtQuantizedParam_t;

typedef struct {
  unsigned x, y, z;
} cnrtDim3_t;
typedef struct cnrtQueue* cnrtQueue_t;
typedef struct cnrtNotifier* cnrtNotifier_t;

#pragma GCC visibility push(default)
extern "C" {
cnrtRet_t cnrtSetDevice(int device);
cnrtRet_t cnrtGetDevice(int* device);
cnrtRet_t cnrtGetDeviceCount(unsigned* count);
cnrtRet_t cnrtSyncDevice();
cnrtRet_t cnrtGetLibVersion(int* major, int* minor, int* patch);

cnrtRet_t cnrtMalloc(void** pointer, size_t bytes);
cnrtRet_t cnrtFree(void* pointer);
cnrtRet_t cnrtHostMalloc(void** pointer, size_t bytes);
cnrtRet_t cnrtFreeHost(void* pointer);
cnrtRet_t cnrtPointerGetAttributes(cnrtPointerAttributes_t* attributes, const void* pointer);
cnrtRet_t cnrtMemsetAsync(void* pointer, int value, size_t bytes, cnrtQueue_t queue);
cnrtRet_t cnrtMemset(void* pointer, int value, size_t bytes);
cnrtRet_t cnrtMemcpy(void* to, void* from, size_t bytes, cnrtMemTransDir_t direction);
cnrtRet_t cnrtMemcpyAsync(void* to, void* from, size_t bytes, cnrtQueue_t queue,
                          cnrtMemTransDir_t direction);
cnrtRet_t cnrtMemcpyAsync_V2(void* to, void* from, size_t bytes, cnrtQueue_t queue,
                             cnrtMemTransDir_t direction);
cnrtRet_t cnrtMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset,
                             cnrtMemTransDir_t direction);
cnrtRet_t cnrtMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset,
                               cnrtMemTransDir_t direction);
cnrtRet_t cnrtCastDataType_V2(const void* from, cnrtDataType_V2_t from_type, void* to,
                              cnrtDataType_V2_t to_type, int count, cnrtQuantizedParam_t scale,
                              cnrtRoundingMode_t how);

cnrtRet_t cnrtQueueCreate(cnrtQueue_t* queue);
cnrtRet_t cnrtQueueSync(cnrtQueue_t queue);
cnrtRet_t cnrtQueueDestroy(cnrtQueue_t queue);
cnrtRet_t cnrtInvokeKernel(const void* kernel, cnrtDim3_t dim, cnrtFunctionType_t type,
                           void** arguments, size_t reserved, cnrtQueue_t queue);

cnrtRet_t cnrtNotifierCreate(cnrtNotifier_t* notifier);
cnrtRet_t cnrtPlaceNotifier(cnrtNotifier_t notifier, cnrtQueue_t queue);
cnrtRet_t cnrtWaitNotifier(cnrtNotifier_t notifier);
cnrtRet_t cnrtQueueWaitNotifier(cnrtNotifier_t notifier, cnrtQueue_t queue, unsigned flags);
cnrtRet_t cnrtNotifierDestroy(cnrtNotifier_t notifier);
cnrtRet_t cnrtNotifierDuration(cnrtNotifier_t start, cnrtNotifier_t end, float* microseconds);
cnrtRet_t cnrtNotifierElapsedTime(cnrtNotifier_t start, cnrtNotifier_t end, float* milliseconds);

cnrtRet_t cnrtGetLastError();
cnrtRet_t cnrtPeekAtLastError();
const char* cnrtGetErrorStr(cnrtRet_t code);
const char* cnrtGetErrorName(cnrtRet_t code);
}

namespace oksim {
cnrtRet_t device_attribute(int* value, cnrtDeviceAttr_t attribute, int device, int arch);
}
#pragma GCC visibility pop
