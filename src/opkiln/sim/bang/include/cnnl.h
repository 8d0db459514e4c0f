// CNNL, the vendor's operator library, is not simulated. These types let a header that only
// mentions it compile.
#pragma once
#include "cnrt.h"

typedef enum { CNNL_STATUS_SUCCESS } cnnlStatus_t;
typedef enum { CNNL_OP_TENSOR_ADD, CNNL_OP_TENSOR_SUB, CNNL_OP_TENSOR_MUL } cnnlOpTensorDesc_t;
typedef enum { CNNL_DTYPE_INVALID, CNNL_DTYPE_HALF, CNNL_DTYPE_FLOAT } cnnlDataType_t;
typedef struct cnnlContext* cnnlHandle_t;
typedef struct cnnlTensorStruct* cnnlTensorDescriptor_t;
