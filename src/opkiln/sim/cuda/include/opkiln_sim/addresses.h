// State spaces, clusters and clocks, as the intrinsics over their PTX instructions.
#pragma once
#include "ptx.h"

#define OKSIM_SPACE(space, Name)                                               \
  OKSIM_INLINE size_t __cvta_generic_to_##space(const void* pointer) {         \
    return oksim::ptx::cvta("cvta.to." #space, size_t(pointer));               \
  }                                                                            \
  OKSIM_INLINE void* __cvta_##space##_to_generic(size_t address) {             \
    return reinterpret_cast<void*>(oksim::ptx::cvta("cvta." #space, address)); \
  }                                                                            \
  OKSIM_INLINE unsigned __is##Name(const void* pointer) {                      \
    return oksim::ptx::isspacep("isspacep." #space, size_t(pointer));          \
  }
OKSIM_SPACE(global, Global)
OKSIM_SPACE(shared, Shared)
OKSIM_SPACE(local, Local)
#undef OKSIM_SPACE

// Constant memory is global memory here, and parameters are local.
inline unsigned __isConstant(const void*) { return false; }
inline unsigned __isGridConstant(const void*) { return false; }
OKSIM_INLINE unsigned __isCtaShared(const void* pointer) { return __isShared(pointer); }
OKSIM_INLINE unsigned __isClusterShared(const void* pointer) {
  return oksim::ptx::isspacep("isspacep.shared::cluster", size_t(pointer));
}

OKSIM_INLINE void* __cluster_map_shared_rank(const void* pointer, unsigned rank) {
  return reinterpret_cast<void*>(oksim::ptx::mapa("mapa.u64", size_t(pointer), rank));
}
OKSIM_INLINE unsigned __cluster_query_shared_rank(const void* pointer) {
  return oksim::ptx::getctarank("getctarank.u64", size_t(pointer));
}

#define OKSIM_REGISTER(Result, function, name) \
  OKSIM_INLINE Result function() { return oksim::ptx::special(name); }
#define OKSIM_REGISTERS(function, name)                                      \
  OKSIM_INLINE dim3 function() {                                             \
    using oksim::ptx::special;                                               \
    return dim3(special(name ".x"), special(name ".y"), special(name ".z")); \
  }
OKSIM_REGISTER(long long, clock64, "clock64")
OKSIM_REGISTER(unsigned, __clusterDimIsSpecified, "is_explicit_cluster")
OKSIM_REGISTER(unsigned, __clusterRelativeBlockRank, "cluster_ctarank")
OKSIM_REGISTER(unsigned, __clusterSizeInBlocks, "cluster_nctarank")
OKSIM_REGISTERS(__clusterDim, "cluster_nctaid")
OKSIM_REGISTERS(__clusterRelativeBlockIdx, "cluster_ctaid")
OKSIM_REGISTERS(__clusterGridDimInClusters, "nclusterid")
OKSIM_REGISTERS(__clusterIdx, "clusterid")
#undef OKSIM_REGISTERS
#undef OKSIM_REGISTER
