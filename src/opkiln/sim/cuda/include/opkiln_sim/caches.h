// Loads and stores with cache hints. There is no cache, so only the volatile one differs.
#pragma once
#include "abi.h"

#define OKSIM_LOAD(name) \
  template <class Value> OKSIM_INLINE Value name(const Value* from) { return *from; }
#define OKSIM_STORE(name)                                                              \
  template <class Value, class Given> OKSIM_INLINE void name(Value* to, Given value) { \
    *to = value;                                                                       \
  }
OKSIM_LOAD(__ldg)
OKSIM_LOAD(__ldca)
OKSIM_LOAD(__ldcg)
OKSIM_LOAD(__ldcs)
OKSIM_LOAD(__ldlu)
OKSIM_STORE(__stwb)
OKSIM_STORE(__stcg)
OKSIM_STORE(__stcs)
OKSIM_STORE(__stwt)
template <class Value> OKSIM_INLINE Value __ldcv(const Value* from) {
  return *static_cast<const volatile Value*>(from);
}
