// half, bfloat16, vector types and intrinsics.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>

#include "testing.h"

static_assert(alignof(float4) == 16 && alignof(float2) == 8 && alignof(float3) == 4 && alignof(uchar4) == 4);
static_assert(sizeof(half) == 2 && alignof(half2) == 4 && alignof(double2) == 16 && sizeof(int3) == 12);

__device__ bool near(float got, float wanted) { return fabsf(got - wanted) <= 1e-5f * fabsf(wanted); }

// `one` is 1, where the compiler cannot see it.
__global__ void intrinsics(float one, half2* sum) {
  int i = one;
  REQUIRE(near(__expf(one), 2.7182818f) && near(__logf(10 * one), 2.3025851f) && near(__powf(2, 3 * one), 8));
  REQUIRE(near(rsqrtf(4 * one), 0.5f) && near(__fdividef(one, 8), 0.125f) && near(normcdff(one), 0.84134475f));
  REQUIRE(sinpif(one) == 0 && cospif(one) == -1 && __saturatef(3 * one) == 1 && __fmaf_rn(one, 2, 3) == 5);
  REQUIRE(min(i, 2) == 1 && max(-i, 2u) == 0xffffffff && max(one, 2.5) == 2.5 && min(one, CUDART_NAN_F) == 1);
  REQUIRE(abs(-1.5f * one) == 1.5f && isinf(one / 0.0f) && sizeof(exp(one)) == 4);
  REQUIRE(__float2int_rn(2.5f * one) == 2 && __float2int_rd(-0.5f * one) == -1 && __float2int_ru(0.1f * one) == 1);
  REQUIRE(__float2int_rz(1e20f * one) == 0x7fffffff && __float2uint_rn(-one) == 0 && __float_as_uint(one) == 0x3f800000);
  REQUIRE(__popc(255 * i) == 8 && __clz(i) == 31 && __clz(i - 1) == 32 && __ffs(8 * i) == 4 && __brev(i) == 0x80000000);
  REQUIRE(__umulhi(i << 31, 6) == 3 && __byte_perm(0x33221100 * i, 0x77665544, 0x7150) == 0x77115500);
  REQUIRE(__funnelshift_l(0x80000000, i, 1) == 3 && __dp4a(0x01ff0203 * i, 0x01010101, 10) == 15);

  half a = 1.5f * one, b = __float2half(0.25f);
  REQUIRE(float(a + b) == 1.75f && __half2float(__hfma(a, b, a)) == 1.875f && a > b && __half2int_rn(a) == 2);
  REQUIRE(float(half(2048 * one) + half(1)) == 2048 && __hisinf(half(65520 * one)) == 1 && float(hsqrt(b)) == 0.5f);
  half2 pair = __hmul2(__floats2half2_rn(one, 2), __half2half2(a));
  REQUIRE(__low2float(pair) == 1.5f && __half22float2(-pair).y == -3 && float(__hmax(a, b)) == 1.5f);
  REQUIRE(float(__shfl_xor_sync(~0u, half(int(threadIdx.x)), 1)) == (threadIdx.x ^ 1));
  atomicAdd(sum, pair);
  __shared__ half slots[32];
  half* slot = slots + threadIdx.x;
  *slot = __half2float(++a);
  REQUIRE(float(*slot) == 2.5f && __half_raw(a).x == 0x4100);
  __nv_bfloat16 c = __float2bfloat16(257 * one);
  REQUIRE(__bfloat162float(c) == 256 && float(c * c) == 65536 && __bfloat1622float2(__floats2bfloat162_rn(one, 3)).y == 3);
}

// A digest of every kind of rounding over a million floats. A GPU's is the value to match.
__global__ void round_all(unsigned* digest) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  float x = __uint_as_float(i << 12 | (i % 3 == 0));
  if (isnan(x)) return;
  unsigned short results[] = {
      __half_as_ushort(__float2half_rn(x)),         __half_as_ushort(__float2half_rz(x)),
      __half_as_ushort(__float2half_ru(x)),         __half_as_ushort(__float2half_rd(x)),
      __bfloat16_as_ushort(__float2bfloat16_rn(x)), __bfloat16_as_ushort(__float2bfloat16_rz(x)),
      __bfloat16_as_ushort(__float2bfloat16_ru(x)), __bfloat16_as_ushort(__float2bfloat16_rd(x))};
  unsigned hash = i ^ __float_as_uint(__half2float(__float2half(x)));
  for (unsigned short result : results) hash = (hash ^ result) * 16777619;
  atomicAdd(digest, hash);
}

int main() {
  half2* sum = zeros<half2>(1);
  intrinsics<<<1, 32>>>(1, sum);
  EXPECT(device_agrees());
  EXPECT(__half2float(fetch(sum).x) == 48 && __half2float(fetch(sum).y) == 96);
  unsigned* digest = zeros<unsigned>(1);
  round_all<<<4096, 256>>>(digest);
  printf("rounding digest %08x\n", fetch(digest));
  return finish();
}
