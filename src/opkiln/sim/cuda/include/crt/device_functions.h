// The functions and variables that nvcc has built in.
#ifndef __DEVICE_FUNCTIONS_H__
#define __DEVICE_FUNCTIONS_H__
#define __DEVICE_LAUNCH_PARAMETERS_H__
#include <opkiln_sim/casts.h>
#include <opkiln_sim/device.h>
#include <opkiln_sim/packed_integers.h>
#include <opkiln_sim/textures.h>
// NVIDIA's wrappers call the two functions of textures.h.
#include <surface_indirect_functions.h>
#include <texture_indirect_functions.h>

extern "C" void cudaGraphSetConditional(cudaGraphConditionalHandle handle, unsigned value);

// An extended lambda is an ordinary one here.
#define __nv_is_extended_device_lambda_closure_type(...) false
#define __nv_is_extended_host_device_lambda_closure_type(...) false
#define __nv_is_extended_device_lambda_with_preserved_return_type(...) false
#endif
