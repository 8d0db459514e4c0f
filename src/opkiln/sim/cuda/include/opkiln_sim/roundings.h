// Arithmetic and conversions with a stated rounding, as the intrinsics over their PTX instructions.
#pragma once
#include "ptx.h"

#define OKSIM_ROUNDED(Result, name, parameters, model, mnemonic, ...)          \
  inline Result name parameters {                                              \
    using oksim::ptx::bits_of;                                                 \
    return oksim::same_bits<Result>(oksim::ptx::model(mnemonic, __VA_ARGS__)); \
  }
#define OKSIM_BINARY(Real, name, opcode, suffix) \
  OKSIM_ROUNDED(Real, name, (Real a, Real b), floating, opcode suffix, bits_of(a), bits_of(b))
#define OKSIM_ARITHMETIC(Real, letter, fma, mode, suffix)                                         \
  OKSIM_BINARY(Real, __##letter##add_##mode, "add", suffix)                                       \
  OKSIM_BINARY(Real, __##letter##sub_##mode, "sub", suffix)                                       \
  OKSIM_BINARY(Real, __##letter##mul_##mode, "mul", suffix)                                       \
  OKSIM_BINARY(Real, __##letter##div_##mode, "div", suffix)                                       \
  OKSIM_ROUNDED(Real, __##letter##rcp_##mode, (Real a), floating, "rcp" suffix, bits_of(a))       \
  OKSIM_ROUNDED(Real, __##letter##sqrt_##mode, (Real a), floating, "sqrt" suffix, bits_of(a))     \
  OKSIM_ROUNDED(Real, fma##_##mode, (Real a, Real b, Real c), floating, "fma" suffix, bits_of(a), \
                bits_of(b), bits_of(c))
#define OKSIM_CONVERSION(To, name, From, mnemonic) \
  OKSIM_ROUNDED(To, name, (From a), cvt, "cvt" mnemonic, bits_of(a))
#define OKSIM_BOTH_WAYS(Integer, integer, type, mode, word)                            \
  OKSIM_CONVERSION(Integer, __float2##integer##_##mode, float, word "i" type ".f32")   \
  OKSIM_CONVERSION(Integer, __double2##integer##_##mode, double, word "i" type ".f64") \
  OKSIM_CONVERSION(float, __##integer##2float_##mode, Integer, word ".f32" type)       \
  OKSIM_CONVERSION(double, __##integer##2double_##mode, Integer, word ".f64" type)
#define OKSIM_MODE(mode, word)                                                                  \
  OKSIM_ARITHMETIC(float, f, __fmaf, mode, word ".f32")                                         \
  OKSIM_ARITHMETIC(double, d, __fma, mode, word ".f64")                                         \
  inline float __fmaf_ieee_##mode(float a, float b, float c) { return __fmaf_##mode(a, b, c); } \
  OKSIM_BOTH_WAYS(int, int, ".s32", mode, word)                                                 \
  OKSIM_BOTH_WAYS(unsigned, uint, ".u32", mode, word)                                           \
  OKSIM_BOTH_WAYS(long long, ll, ".s64", mode, word)                                            \
  OKSIM_BOTH_WAYS(unsigned long long, ull, ".u64", mode, word)                                  \
  OKSIM_CONVERSION(float, __double2float_##mode, double, word ".f32.f64")

OKSIM_MODE(rn, ".rn")
OKSIM_MODE(rz, ".rz")
OKSIM_MODE(ru, ".rp")
OKSIM_MODE(rd, ".rm")
