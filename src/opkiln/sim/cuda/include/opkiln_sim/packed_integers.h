// The rarer integer intrinsics, most of which work on two or four numbers in one word.
#pragma once
#include "ptx.h"

inline unsigned __fns(unsigned mask, unsigned base, int offset) {
  return oksim::ptx::bitwise("fns.b32", mask, base, offset);
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return oksim::ptx::bitwise("shf.l.clamp.b32", low, high, shift);
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return oksim::ptx::bitwise("shf.r.clamp.b32", low, high, shift);
}
inline int __dp2a_lo(int a, int b, int sum) {
  return oksim::ptx::integer("dp2a.lo.s32.s32", a, b, sum);
}
inline int __dp2a_hi(int a, int b, int sum) {
  return oksim::ptx::integer("dp2a.hi.s32.s32", a, b, sum);
}
inline int __dp4a(char4 a, char4 b, int sum) {
  return __dp4a(oksim::same_bits<int>(a), oksim::same_bits<int>(b), sum);
}
inline int __hadd(int a, int b) { return ((long long)a + b) >> 1; }
inline int __rhadd(int a, int b) { return ((long long)a + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return ((long long)a + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return ((long long)a + b + 1) >> 1; }
#define __nv_bswap16 __builtin_bswap16
#define __nv_bswap32 __builtin_bswap32
#define __nv_bswap64 __builtin_bswap64

namespace oksim {

template <class Lane>
constexpr int clamped(int x) {
  constexpr int most = (1 << (8 * sizeof(Lane) - (Lane(-1) < 0))) - 1,
                least = Lane(-1) < 0 ? -most - 1 : 0;
  return x > most ? most : x < least ? least : x;
}

}  // namespace oksim

// The expression gives one lane of the result from that lane's x and y.
#define OKSIM_LANES(name, Type, ...)                                      \
  inline unsigned name(unsigned a, unsigned b = 0) {                      \
    using Lane = Type;                                                    \
    unsigned result = 0;                                                  \
    for (unsigned bits = 8 * sizeof(Lane), at = 0; at < 32; at += bits) { \
      const int x = Lane(a >> at), y = Lane(b >> at);                     \
      result |= (unsigned(__VA_ARGS__) & ((1u << bits) - 1)) << at;       \
    }                                                                     \
    return result;                                                        \
  }
#define OKSIM_SIGNED(name, ...) \
  OKSIM_LANES(name##2, short, __VA_ARGS__) OKSIM_LANES(name##4, signed char, __VA_ARGS__)
#define OKSIM_EITHER(name, ...)                      \
  OKSIM_SIGNED(name##s, __VA_ARGS__)                 \
  OKSIM_LANES(name##u2, unsigned short, __VA_ARGS__) \
  OKSIM_LANES(name##u4, unsigned char, __VA_ARGS__)
#define OKSIM_ORDER(name, symbol) \
  OKSIM_EITHER(__vcmp##name, -(x symbol y)) OKSIM_EITHER(__vset##name, x symbol y)

OKSIM_SIGNED(__vadd, x + y)
OKSIM_SIGNED(__vsub, x - y)
OKSIM_SIGNED(__vneg, -x)
OKSIM_SIGNED(__vabs, x < 0 ? -x : x)
OKSIM_SIGNED(__vaddss, oksim::clamped<Lane>(x + y))
OKSIM_SIGNED(__vsubss, oksim::clamped<Lane>(x - y))
OKSIM_LANES(__vaddus2, unsigned short, oksim::clamped<Lane>(x + y))
OKSIM_LANES(__vaddus4, unsigned char, oksim::clamped<Lane>(x + y))
OKSIM_LANES(__vsubus2, unsigned short, oksim::clamped<Lane>(x - y))
OKSIM_LANES(__vsubus4, unsigned char, oksim::clamped<Lane>(x - y))
OKSIM_SIGNED(__vcmpeq, -(x == y))
OKSIM_SIGNED(__vcmpne, -(x != y))
OKSIM_SIGNED(__vseteq, x == y)
OKSIM_SIGNED(__vsetne, x != y)
OKSIM_EITHER(__vmax, x > y ? x : y)
OKSIM_EITHER(__vmin, x < y ? x : y)
OKSIM_EITHER(__vabsdiff, x > y ? x - y : y - x)
OKSIM_ORDER(lt, <)
OKSIM_ORDER(le, <=)
OKSIM_ORDER(gt, >)
OKSIM_ORDER(ge, >=)
inline unsigned __vsadu4(unsigned a, unsigned b) {
  return __dp4a(__vabsdiffu4(a, b), 0x01010101u, 0u);
}
