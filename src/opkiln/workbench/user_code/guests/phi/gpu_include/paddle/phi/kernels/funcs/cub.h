// CUB, for the kernels that call it themselves. reduce_function.h does without.
#pragma once
#if __has_include(<cub/cub.cuh>)
#include <cub/cub.cuh>
#endif
