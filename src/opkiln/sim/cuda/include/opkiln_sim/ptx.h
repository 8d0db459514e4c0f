// The models of PTX instructions. ptx/table.py says which one serves each mnemonic, and native/ptx/
// defines them. A model takes the whole mnemonic, and then the operands in PTX's order.
#pragma once
#include "bits.h"

namespace oksim {
using Register = unsigned long long;
}

namespace oksim::ptx {

// The registers between braces.
struct Vector {
  Register* at;
  int count;
};

// An asm statement's operands, on their way into and out of registers.
template <class Value>
OKSIM_INLINE Register bits_of(Value value) {
  return same_bits<Register>(value);
}
OKSIM_INLINE Register bits_of(int value) { return value; }
OKSIM_INLINE Register bits_of(short value) { return value; }
OKSIM_INLINE Register bits_of(signed char value) { return value; }
template <class Value>
OKSIM_INLINE void assign(Value& to, Register bits) {
  to = same_bits<Value>(bits);
}
template <class Value>
OKSIM_INLINE void assign(volatile Value& to, Register bits) {
  to = same_bits<Value>(bits);
}

#pragma GCC visibility push(default)
using Mnemonic = const char*;

// Registers that outlive their asm statement, and the special ones such as %laneid.
Register& declare(const char* name);
Register& named(const char* name);
Register special(const char* name);

// Addresses.
Register cvta(Mnemonic, Register address);
Register isspacep(Mnemonic, Register address);
Register mapa(Mnemonic, Register address, Register rank);
Register getctarank(Mnemonic, Register address);

// Arithmetic. These depend on their operands alone, except for the carry of add.cc and its kin.
Register integer(Mnemonic, Register a, Register b = 0, Register c = 0);
Register bitwise(Mnemonic, Register a, Register b = 0, Register c = 0, Register d = 0);
Register floating(Mnemonic, Register a, Register b = 0, Register c = 0);
Register testp(Mnemonic, Register a);
Register compare(Mnemonic, Register a, Register b, Register predicate = 0);
Register select(Mnemonic, Register a, Register b, Register condition);
Register cvt(Mnemonic, Register a, Register b = 0);

// Memory. A cache policy changes nothing.
void load(Mnemonic, Vector to, Register address, Register policy = 0);
void store(Mnemonic, Register address, Vector values, Register policy = 0);
void atom(Mnemonic, Vector old, Register address, Vector values, Register swapped = 0,
          Register policy = 0);
void red(Mnemonic, Register address, Vector values, Register policy = 0);
void fence(Mnemonic);
void fence_proxy(Mnemonic);

// Warps.
Register shfl(Mnemonic, Register value, Register lane, Register bounds, Register mask);
Register vote(Mnemonic, Register predicate, Register mask);
Register match(Mnemonic, Register value, Register mask);
Register redux(Mnemonic, Register value, Register mask);
Register activemask(Mnemonic);
Register elect(Mnemonic, Register mask);

// Barriers and control. A count of 0 threads means the whole block.
void bar_warp(Mnemonic, Register mask);
void bar(Mnemonic, Register barrier, Register threads = 0);
Register bar_red(Mnemonic, Register barrier, Register predicate);
Register bar_red(Mnemonic, Register barrier, Register threads, Register predicate);
void barrier_cluster(Mnemonic);
void mbarrier_init(Mnemonic, Register barrier, Register arrivals);
void mbarrier_inval(Mnemonic, Register barrier);
Register mbarrier_arrive(Mnemonic, Register barrier, Register count_or_bytes = 1);
void mbarrier_bytes(Mnemonic, Register barrier, Register bytes);
Register mbarrier_wait(Mnemonic, Register barrier, Register state_or_parity, Register time = 0);
Register mbarrier_pending_count(Mnemonic, Register state);
void nanosleep(Mnemonic, Register time);
[[noreturn]] void exit(Mnemonic);
[[noreturn]] void trap(Mnemonic);

// Copies in the background. `blocks` is a multicast's mask.
void cp_async(Mnemonic, Register to, Register from, Register bytes, Register source_bytes = ~0ull,
              Register policy = ~0ull);
void cp_async_commit(Mnemonic);
void cp_async_wait(Mnemonic, Register groups_left = 0);
void cp_async_arrive(Mnemonic, Register barrier);
void st_async(Mnemonic, Register to, Vector values, Register barrier);
void bulk_load(Mnemonic, Register to, Register from, Register bytes, Register barrier,
               Register blocks = 0, Register policy = 0);
void bulk_store(Mnemonic, Register to, Register from, Register bytes, Register policy = 0);
void tensor_load(Mnemonic, Register to, Register map, Vector corner, Register barrier,
                 Register blocks = 0, Register policy = 0);
void tensor_store(Mnemonic, Register map, Vector corner, Register from, Register policy = 0);
void bulk_commit(Mnemonic);
void bulk_wait(Mnemonic, Register groups_left);

// Tensor cores. wgmma gets the addresses of its accumulators, and `a` is a descriptor or a
// fragment.
void ldmatrix(Mnemonic, Vector to, Register row);
void stmatrix(Mnemonic, Register row, Vector values);
Register movmatrix(Mnemonic, Register value);
void mma(Mnemonic, Vector d, Vector a, Vector b, Vector c);
void wgmma(Mnemonic, Vector accumulators, Vector a, Register b, Register accumulates,
           Register sign_of_a = 1, Register sign_of_b = 1, Register first_transposed = 0,
           Register second_transposed = 0);
void wgmma_fence(Mnemonic);
void wgmma_commit(Mnemonic);
void wgmma_wait(Mnemonic, Register groups_left);
#pragma GCC visibility pop

}  // namespace oksim::ptx
