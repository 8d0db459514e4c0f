// Integer arithmetic, logic and bit fields.
#pragma once
#include "form.h"

namespace oksim::ptx {

// The part of a product that .lo, .hi or .wide asks for.
inline u64 product(const Form& f, u64 a, u64 b) {
  Type type = f.type();
  const bool is_24 = f.opcode() == "mul24"_w || f.opcode() == "mad24"_w;
  if (is_24) type.bits = 24;
  unsigned __int128 whole = (unsigned __int128)type.number(a) * type.number(b);
  return f.has("hi"_w) ? whole >> (is_24 ? 16 : type.bits) : whole;
}

// Adds or subtracts, with the thread's carry flag going in, coming out, both or neither.
inline u64 with_carry(const Form& f, u64 a, u64 b, bool subtracts, bool takes_carry) {
  const u64 mask = low_bits(f.type().bits);
  __int128 term = __int128(b & mask) + (takes_carry && running->history.carry);
  __int128 sum = (a & mask) + (subtracts ? -term : term);
  if (f.has("cc"_w)) running->history.carry = sum < 0 || sum > mask;
  return sum;
}

// dp4a multiplies four bytes by four, and dp2a two 16-bit halves by two of four bytes.
inline u64 dot_product(const Form& f, u64 a, u64 b, u64 sum) {
  const int count = f.opcode() == "dp4a"_w ? 4 : 2, first = f.has("hi"_w) ? 2 : 0;
  const Type left{f.types[0].kind, u8(32 / count)}, right{f.types[1].kind, 8};
  for (int i = 0; i < count; ++i)
    sum += left.extended(left.lane(a, i)) * right.extended(right.lane(b, first + i));
  return sum;
}

inline u64 integer_lane(const Form& f, u64 a, u64 b, u64 c) {
  const Type& type = f.type();
  const __int128 x = type.number(a), y = type.number(b);
  switch (f.opcode()) {
    case "add"_w:
    case "sub"_w:
      if (f.clamps)
        return std::clamp(f.opcode() == "add"_w ? x + y : x - y, type.least(), type.most());
      return with_carry(f, a, b, f.opcode() == "sub"_w, false);
    case "addc"_w:
    case "subc"_w:
      return with_carry(f, a, b, f.opcode() == "subc"_w, true);
    case "mul"_w:
    case "mul24"_w:
      return product(f, a, b);
    case "mad"_w:
    case "mad24"_w:
    case "madc"_w:
      if (f.has("wide"_w)) return product(f, a, b) + c;
      return with_carry(f, product(f, a, b), c, false, f.opcode() == "madc"_w);
    case "div"_w:
      return x / y;
    case "rem"_w:
      return x % y;
    case "min"_w:
      return f.relu && std::min(x, y) < 0 ? 0 : std::min(x, y);
    case "max"_w:
      return f.relu && std::max(x, y) < 0 ? 0 : std::max(x, y);
    case "abs"_w:
      return x < 0 ? -x : x;
    case "neg"_w:
      return -x;
    case "sad"_w:
      return c + (x < y ? y - x : x - y);
    default:
      return dot_product(f, a, b, c);
  }
}

Register integer(Mnemonic mnemonic, Register a, Register b, Register c) {
  const Form& f = form_of(mnemonic);
  Type type = f.type();
  if (f.which({"div"_w, "rem"_w}) && !type.lane(b, 0))
    fail_illegal(OKSIM_CALLER, "divides an integer by zero");
  if (type.lanes == 2)
    return type.lane(integer_lane(f, a, b, 0), 0) |
           type.lane(integer_lane(f, a >> 16, b >> 16, 0), 0) << 16;
  type.bits *= f.has("wide"_w) ? 2 : 1;
  return type.extended(integer_lane(f, a, b, c));
}

// A position past the top reads as the sign, or as zero.
inline u64 extract_field(const Type& type, u64 value, u32 position, u32 length) {
  if (!length) return 0;
  u64 field = type.number(value) >> std::min(position, 64u);
  return length >= type.bits ? field : Type{type.kind, u8(length)}.extended(field);
}

inline u32 permute(const Form& f, u64 bytes, u32 selector) {
  const u32 mode = selector & 3;
  u32 result = 0;
  for (u32 i = 0; i < 4; ++i) {
    u32 choice = selector >> 4 * i & 15;
    switch (f.words.back()) {
      case "f4e"_w:
        choice = mode + i;
        break;
      case "b4e"_w:
        choice = (mode - i) & 7;
        break;
      case "rc8"_w:
        choice = mode;
        break;
      case "ecl"_w:
        choice = std::max(mode, i);
        break;
      case "ecr"_w:
        choice = std::min(mode, i);
        break;
      case "rc16"_w:
        choice = mode % 2 * 2 + i % 2;
        break;
    }
    u32 byte = bytes >> 8 * (choice & 7) & 0xff;
    result |= (choice & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;  // Bit 3 asks for the sign.
  }
  return result;
}

// The position of the nth set bit, counting from `base` on: upwards, or downwards if n < 0.
inline u32 nth_set_bit(u32 mask, u32 base, int n) {
  if (n == 0) return base < 32 && mask >> base & 1 ? base : -1;
  for (u32 at = base, left = abs(n); at < 32; at += n > 0 ? 1 : -1)
    if (mask >> at & 1 && --left == 0) return at;
  return -1;
}

inline u64 bitwise_result(const Form& f, u64 a, u64 b, u64 c, u64 d) {
  const Type& type = f.type();
  const u64 own = type.lane(a, 0), pair = b << 32 | u32(a);
  // A count of 32 or more is either clamped or wrapped.
  auto count = [&](u32 given) { return f.has("clamp"_w) ? std::min(given, 32u) : given % 32; };
  switch (f.opcode()) {
    case "and"_w:
      return a & b;
    case "or"_w:
      return a | b;
    case "xor"_w:
      return a ^ b;
    case "not"_w:
      return ~a;
    case "cnot"_w:
      return !own;
    case "shl"_w:
      return u32(b) >= 64 ? 0 : a << u32(b);
    case "shr"_w:
      return type.number(a) >> std::min(u32(b), 64u);
    case "shf"_w:
      return f.has("l"_w) ? pair << count(c) >> 32 : pair >> count(c);
    case "popc"_w:
      return __builtin_popcountll(own);
    case "clz"_w:
      return own ? __builtin_clzll(own) - (64 - type.bits) : type.bits;
    case "brev"_w:
      return __brevll(own) >> (64 - type.bits);
    case "bfind"_w: {
      u64 digits = type.number(a) < 0 ? ~type.extended(a) : own;
      u32 top = digits ? 63 - __builtin_clzll(digits) : 0;
      return !digits ? 0xffffffff : f.has("shiftamt"_w) ? type.bits - 1 - top : top;
    }
    case "bfe"_w:
      return extract_field(type, a, u8(b), u8(c));
    case "bfi"_w: {
      u64 mask = u8(c) >= 64 ? 0 : low_bits(u8(d)) << u8(c);
      return mask ? (b & ~mask) | (a << u8(c) & mask) : b;
    }
    case "bmsk"_w:
      return low_bits(count(b)) << count(a);
    case "szext"_w:
      return extract_field(type, a, 0, count(b));
    case "prmt"_w:
      return permute(f, pair, c);
    case "fns"_w:
      return nth_set_bit(a, b, c);
    default: {  // lop3: d is the truth table.
      u64 result = 0;
      for (int row = 0; row < 8; ++row)
        if (d >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      return result;
    }
  }
}

Register bitwise(Mnemonic mnemonic, Register a, Register b, Register c, Register d) {
  const Form& f = form_of(mnemonic);
  return f.type().extended(bitwise_result(f, a, b, c, d));
}

}  // namespace oksim::ptx
