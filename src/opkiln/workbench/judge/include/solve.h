// Older solutions include this header. The judge finds solve() with no declaration.
#pragma once
#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif
