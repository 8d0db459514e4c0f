// What compiled BANG C code calls in the simulator's runtime. Both sides include this file.
#pragma once
#include <stddef.h>

#include "cnrt_api.h"
#include "opkiln_sim/sixteen_bits.h"

// clang-format off
typedef enum {
  GDRAM2GDRAM, GDRAM2LDRAM, GDRAM2SRAM, GDRAM2NRAM, GDRAM2WRAM,
  LDRAM2GDRAM, LDRAM2LDRAM, LDRAM2SRAM, LDRAM2NRAM, LDRAM2WRAM,
  SRAM2GDRAM,  SRAM2LDRAM,  SRAM2SRAM,  SRAM2NRAM,  SRAM2WRAM,
  NRAM2GDRAM,  NRAM2LDRAM,  NRAM2SRAM,  NRAM2NRAM,  NRAM2WRAM,
  WRAM2GDRAM,  WRAM2LDRAM,  WRAM2SRAM,  WRAM2NRAM,
} mluMemcpyDirection_t;
// clang-format on

#pragma GCC visibility push(default)
namespace oksim {

enum Space { kGdram, kLdram, kSram, kNram, kWram, kSpaces };  // in the order of the directions

int add_module(const void* address_inside, bool has_native_host);

// What stands between <<< and >>>. The next kernel that is called takes it.
void set_configuration(cnrtDim3_t dim, int type);

using RunTask = void (*)(const void* parameters);
RunTask& task_named(const char* unit, const char* kernel);

struct KernelCall {
  const char* name;
  int arch;
  RunTask task;
  const void* parameters;
};
void run_kernel(const KernelCall& call);
void add_invoker(void* kernel, void (*invoke)(void* kernel, void** arguments));

struct Declaration {
  Space space;
  const char* name;
  int id;     // It tells declarations of one name apart.
  int banks;  // of WRAM
  int arch;
};
// The memory of an on-chip variable. An array with no size has 0 bytes.
void* declare(Declaration, size_t bytes, const void* initial);
[[noreturn]] void refuse_assembly(const char* text);

// One side of a copy: `outer` times over, `inner` pieces.
struct Walk {
  long long inner_stride = 0, inner = 1, outer_stride = 0, outer = 1;
};
void copy(void* to, const void* from, unsigned size, int direction, bool async, int dimensions,
          Walk destination, Walk source);

enum Pipe { kIo, kMove, kCompute, kPipes };
// `pipe` is where it queues, or kPipes if the core waits for it.
void fill(const char* name, Space space, Pipe pipe, void* to, unsigned count, const void* value,
          size_t size, Walk walk);
bool is_off_chip(const void* address);
void require_space(const char* name, Space space, const void* address, size_t size);
void wait_for(unsigned pipes);  // a bit for each
void barrier(const char* name, bool cores, bool memory_cores, bool whole_union);

enum class Type { kFloat, kHalf, kBfloat16, kI8, kU8, kI16, kU16, kI32, kU32, kI64, kU64 };

struct Intrinsic {
  const char* name;
  int since = 372;  // the first architecture that has it
};

// A vector in NRAM, or with no address one number.
struct Operand {
  const void* at = nullptr;
  Type type = Type::kFloat;
  double number = 0;
  bool is_number = true;
  long long period = -1;  // its length, if it repeats
  unsigned stretch = 1;   // how many results in a row use each of its elements
};

struct Formula {
  double (*one)(double a, double b, double c);
  // The same for the commonest case, at the speed of plain code. A null b means `number`.
  void (*floats)(float* y, const float* a, const float* b, float number, unsigned n) = nullptr;
};

// The inputs for which an intrinsic is specified, and what it costs.
struct Limits {
  bool (*allows)(double a, double b) = nullptr;
  const char* allowed = "";
  bool transcendental = false;
  unsigned hidden_nram = 0;
};
void map(Intrinsic, Formula, Limits, Operand to, unsigned n, Operand a, Operand b, Operand c);

struct Step {
  double (*formula)(double so_far, double operand);
  Operand operand;
};
void chain(Intrinsic, Operand to, unsigned n, Operand first, const Step* steps, int count);

// The suffixes of conversions: to the nearest even, toward zero, away from zero, up, down, and to
// the nearest with ties away from zero or upward.
enum class Round { rn, tz, oz, up, dn, rd, rm };
double rounded(double value, Type to, Round how);
void convert(Intrinsic, Operand to, Operand a, unsigned n, int shift, Round how);

enum class Fold { kSum, kCount, kFindFirst, kFindLast };
double fold(Intrinsic, Fold, Operand a, unsigned n);
void sum_groups(Operand to, Operand a, unsigned n);
void arg_extreme(Intrinsic, bool largest, Operand to, size_t room, Operand a, unsigned n);
// `old` may be absent.
void atomic(Intrinsic, Formula, Operand old, Operand to, Operand a, unsigned n);

// A mask holds a number for each element, or with `is_packed` a bit, the lowest first.
unsigned filter(Intrinsic, Operand to, Operand a, Operand mask, bool is_packed, unsigned n);
void compare_into_bits(Intrinsic, Formula, void* to, Operand a, Operand b, unsigned n);
void look_up(Operand to, Operand indices, Operand table, unsigned n, unsigned table_length);
void move(void* to, const void* from, unsigned size, Walk destination, Walk source);
// The result, row by row, is what `walk` visits from element `first` on.
void reorder(Intrinsic, Operand to, Operand a, long long first, Walk walk);
struct Padding {
  unsigned channels, height, width, top, bottom, left, right;
};
void pad(Intrinsic, Operand to, Operand a, Padding, double value);
void repeat_each(Operand to, Operand a, Operand repeats, unsigned n);

// Pieces of one size. On one side they are a stride apart, and on the other at given offsets.
struct Pieces {
  Operand offsets;
  const void* mask;  // A piece whose bit is 0 is skipped. It may be null.
  unsigned size, stride, count;
  bool scatters = false;
};
void copy_pieces(const char* name, void* to, const void* from, int direction, bool async, Pieces);

struct Window {
  unsigned channels, height, width, kernel_h, kernel_w, stride_w, stride_h;
  unsigned dilation_h = 1, dilation_w = 1, out_dilation_h = 1, out_dilation_w = 1;
};
enum class Pooling { kSum, kAverage, kMin, kMax, kNanMax };
// Either result may be absent.
void pool(Intrinsic, Pooling, Operand values, Operand indices, Operand image, Window);

// A matrix product is a convolution with a window of one cell. The result is scaled by 2^shift.
void convolve(Intrinsic, Operand to, Operand image, Operand weights, Window, unsigned filters,
              int shift);
void reshape_filter(Operand to, Operand a, unsigned rows, unsigned long long length);

}  // namespace oksim
#pragma GCC visibility pop
