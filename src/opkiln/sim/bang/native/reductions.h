// Reductions, and atomic updates. Sums are taken in double and rounded once.
#pragma once
#include "vectors.h"

namespace oksim {

inline Number sum_of(const Number* numbers, size_t count) {
  Number sum{0, false};
  for (size_t i = 0; i < count; ++i)
    sum.value += numbers[i].value, sum.unwritten |= numbers[i].unwritten;
  return sum;
}

double fold(Intrinsic intrinsic, Fold how, Operand a, unsigned n) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(n)) return 0;
  const Number* x = call.read(a, n);
  call.charge(n, a.type);
  catch_up_with(kCompute);
  auto is_set = [](Number number) { return number.value != 0; };
  if (how == Fold::kFindFirst || how == Fold::kFindLast) {
    for (size_t step = 0; step < n; ++step)
      if (size_t i = how == Fold::kFindFirst ? step : n - 1 - step; call.used(x[i]) != 0) return i;
    return 0xffffffff;
  }
  double sum = call.used(sum_of(x, n));
  return how == Fold::kSum ? sum : std::count_if(x, x + n, is_set);
}

void sum_groups(Operand to, Operand a, unsigned n) {
  VectorCall call({"__bang_reduce_sum"}, OKSIM_CALLER);
  if (!call.runs(n)) return;
  const size_t group = 128 / size_of(a.type);
  call.require(n % group == 0, "it sums each group of 128 bytes, and takes whole groups",
               "misaligned");
  const Number* x = call.read(a, n);
  for (size_t at = 0; at < n; at += group) {
    Number sum = sum_of(x + at, group);
    call.write(advanced(to, at), &sum, 1);
  }
  call.charge(n, a.type);
}

// `room` is the size of the destination, where the compiler knows it.
void arg_extreme(Intrinsic intrinsic, bool largest, Operand to, size_t room, Operand a,
                 unsigned n) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  const uintptr_t address = uintptr_t(to.at), size = size_of(to.type);
  const bool is_local = on_running_stack(address);
  if (running->is_memory_core() && is_local) memset((void*)address, 0, size);
  if (!call.runs(n)) return;
  const Number* x = call.read(a, n);
  size_t best = 0;
  for (size_t i = 1; i < n; ++i) {
    double value = x[i].value, so_far = x[best].value;
    if ((largest ? value > so_far : value < so_far) || (so_far != so_far && value == value))
      best = i;
  }
  call.charge(n, a.type);

  if (is_local && room == size_t(-1)) room = 2 * size;
  if (Region* region = is_local ? nullptr : memory.near(address))
    room = region->holds(address, address + size) ? region->start + region->size - address : -1;
  if (room < size + 8 || is_local)
    tell({"out-of-bounds", kWarning, call.site}, [&] {
      return format("gives %s %s of %zu bytes for its result, which takes %zu in NRAM", call.name,
                    is_local ? "a local variable" : "a buffer", room, size + 8);
    }, "the value is followed by its position in 8 bytes; declare __nram__ float result[4]");
  const Number value{x[best].value, sum_of(x, n).unwritten};
  const size_t rest = std::min<size_t>(8, std::max(room, size) - size);
  Number position[8];
  for (int i = 0; i < 8; ++i) position[i] = {double(best >> 8 * i & 255), value.unwritten};
  if (is_local) {
    call.store({address, size}, to.type, &value);
    call.store({address + size, rest}, Type::kU8, position);
    return void(call.used(value));
  }
  call.write(to, &value, 1);
  if (rest) call.write({advanced(to, 1).at, Type::kU8}, position, rest);
}

void atomic(Intrinsic intrinsic, Formula formula, Operand old, Operand to, Operand a, unsigned n) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(n)) return;
  call.require(uintptr_t(to.at) % size_of(to.type) == 0, "dst is aligned to its type",
               "misaligned");
  const Span span = call.checked(to, n, true, kGdram, {kPipes, true});
  Number* y = call.numbers_in(span, to.type);
  call.used(sum_of(y, n));
  const Number* x = a.is_number ? nullptr : call.read(a, n);
  if (!old.is_number) call.write(old, y, n);
  for (size_t i = 0; i < n; ++i)
    y[i] = {formula.one(y[i].value, x ? call.used(x[i]) : a.number, 0), false};
  call.store(span, to.type, y);
  issue(kIo, io_ns(launch.device(), span.size, 1, false), call.site);
  catch_up_with(kIo);
}

}  // namespace oksim
