// Atomics, for the types that CUDA itself has them for. Each returns the old value.
#pragma once
#include "bits.h"

#define OKSIM_ATOMIC_NAMED(name, Value, kind, parameters, ...)                                 \
  OKSIM_INLINE Value name parameters {                                                         \
    Value old =                                                                                \
        oksim::same_bits<Value>(oksim::atomic_load(address, sizeof old, oksim::Atomic::kind)); \
    Value next = __VA_ARGS__;                                                                  \
    oksim::atomic_store(address, sizeof old, oksim::Atomic::kind,                              \
                        oksim::same_bits<unsigned long long>(next));                           \
    return old;                                                                                \
  }
#define OKSIM_ATOMIC_SCOPES(name, ...)          \
  OKSIM_ATOMIC_NAMED(name, __VA_ARGS__)         \
  OKSIM_ATOMIC_NAMED(name##_block, __VA_ARGS__) \
  OKSIM_ATOMIC_NAMED(name##_system, __VA_ARGS__)
#define OKSIM_ATOMIC(name, Value, kind, ...) \
  OKSIM_ATOMIC_SCOPES(name, Value, kind, (Value * address, Value value), __VA_ARGS__)
#define OKSIM_ATOMIC_CAS(Value)                                       \
  OKSIM_ATOMIC_SCOPES(atomicCAS, Value, kCompareAndSwap,              \
                      (Value * address, Value expected, Value value), \
                      old == expected ? value : old)
#define OKSIM_ATOMIC_BITS(Value)                                     \
  OKSIM_ATOMIC(atomicMin, Value, kUpdate, value < old ? value : old) \
  OKSIM_ATOMIC(atomicMax, Value, kUpdate, value > old ? value : old) \
  OKSIM_ATOMIC(atomicAnd, Value, kMayPoll, old& value)               \
  OKSIM_ATOMIC(atomicOr, Value, kMayPoll, old | value)               \
  OKSIM_ATOMIC(atomicXor, Value, kMayPoll, old ^ value)
#define OKSIM_ATOMIC_INTEGER(Value)                     \
  OKSIM_ATOMIC(atomicAdd, Value, kMayPoll, old + value) \
  OKSIM_ATOMIC(atomicExch, Value, kMayPoll, value)      \
  OKSIM_ATOMIC_BITS(Value)                              \
  OKSIM_ATOMIC_CAS(Value)

OKSIM_ATOMIC_INTEGER(int)
OKSIM_ATOMIC_INTEGER(unsigned)
OKSIM_ATOMIC_INTEGER(unsigned long long)
OKSIM_ATOMIC_BITS(long long)
OKSIM_ATOMIC_CAS(unsigned short)
OKSIM_ATOMIC(atomicSub, int, kMayPoll, old - value)
OKSIM_ATOMIC(atomicSub, unsigned, kMayPoll, old - value)
OKSIM_ATOMIC(atomicInc, unsigned, kUpdate, old >= value ? 0 : old + 1)
OKSIM_ATOMIC(atomicDec, unsigned, kUpdate, old == 0 || old > value ? value : old - 1)
OKSIM_ATOMIC(atomicAdd, float, kUpdate, old + value)
OKSIM_ATOMIC(atomicAdd, double, kUpdate, old + value)
OKSIM_ATOMIC(atomicExch, float, kMayPoll, value)
// sm_90 adds vectors, one element at a time.
OKSIM_INLINE float2 atomicAdd(float2* to, float2 v) {
  return {atomicAdd(&to->x, v.x), atomicAdd(&to->y, v.y)};
}
OKSIM_INLINE float4 atomicAdd(float4* to, float4 v) {
  return {atomicAdd(&to->x, v.x), atomicAdd(&to->y, v.y), atomicAdd(&to->z, v.z),
          atomicAdd(&to->w, v.w)};
}
