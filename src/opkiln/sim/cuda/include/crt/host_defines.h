// CUDA's keywords. The headers in this folder stand for those of nvcc's own crt/, and have the same
// guards. Everything else of the toolkit is NVIDIA's real header.
#ifndef __HOST_DEFINES_H__
#define __HOST_DEFINES_H__

#ifdef __CUDACC__
// rewrite.py looks for these.
#define __global__ __global__
#define __shared__ __shared__
#define __device__ __oksim_device__
#define __constant__ __oksim_device__
#define __managed__ __oksim_device__
#define __launch_bounds__ __launch_bounds__
#define __cluster_dims__ __cluster_dims__
#define __maxnreg__ __maxnreg__
// The host compiler would take it as a promise that no other thread writes during a barrier.
#define __restrict__
#define __noinline__
#ifndef __clang__
#define __builtin_assume(condition) void(0)
#endif
#else
#define __global__
#define __shared__
#define __device__
#define __constant__
#define __managed__
#define __launch_bounds__(...)
#endif

#define __host__
#define __grid_constant__
#define __forceinline__ __inline__ __attribute__((always_inline))
#define __inline_hint__
#define __no_return__ __attribute__((noreturn))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define __device_builtin__
#define __device_builtin_texture_type__
#define __device_builtin_surface_type__
#define __cudart_builtin__
#define __nv_pure__
#define CUDARTAPI
#define CUDARTAPI_CDECL

#define __CUDA_ARCH_HAS_FEATURE__(feature) __CUDA_ARCH_FEAT_##feature
#ifdef __CUDA_ARCH_SPECIFIC__
#define __CUDA_HAS_ARCH_SPECIFIC(arch) (__CUDA_ARCH_SPECIFIC__ == arch * 10)
#else
#define __CUDA_HAS_ARCH_SPECIFIC(arch) 0
#endif
#define __CUDA_HAS_ARCH_FAMILY_SPECIFIC(arch) __CUDA_HAS_ARCH_SPECIFIC(arch)

// The simulator has the runtime API under the same names for kernels as for the host.
#define __CUDA_DEVICE_RUNTIME_API_H__
// The real header of this name only checks the host compiler's version.
#define __HOST_CONFIG_H__

#endif
