#include <opkiln_sim/torch_cuda.h>
