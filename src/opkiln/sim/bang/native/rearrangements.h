// Calls that move elements and compute nothing: by a mask, a table, offsets or a pattern.
#pragma once
#include "vectors.h"

namespace oksim {

unsigned filter(Intrinsic intrinsic, Operand to, Operand a, Operand mask, bool is_packed,
                unsigned n) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(n)) return 0;
  Number *x = call.read(a, n), *keeps = is_packed ? call.read_bits(mask.at, n) : call.read(mask, n);
  unsigned kept = 0;
  for (size_t i = 0; i < n; ++i)
    if (call.used(keeps[i]) != 0) x[kept++] = x[i];
  if (kept) call.write(to, x, kept);
  call.charge(n, a.type);
  catch_up_with(kCompute);
  return kept;
}

void look_up(Operand to, Operand indices, Operand table, unsigned n, unsigned table_length) {
  VectorCall call({"__bang_lut"}, OKSIM_CALLER);
  if (!call.runs(n)) return;
  call.require(table_length && table_length % 64 == 0, "the table's length is a multiple of 64",
               "misaligned");
  Number *y = call.read(to, n), *at = call.read(indices, n),
         *entries = call.read(table, table_length);
  for (size_t i = 0; i < n; ++i) {
    if (at[i].value < table_length) y[i] = entries[size_t(at[i].value)];
    y[i].unwritten |= at[i].unwritten;
  }
  call.write(to, y, n);
  call.charge(n, to.type);
}

void reorder(Intrinsic intrinsic, Operand to, Operand a, long long first, Walk walk) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  const size_t n = walk.inner * walk.outer;
  if (!call.runs(n)) return;
  Number *x = call.read(a, n), *y = call.room(n), *next = y;
  call.checked(to, n, true);
  call.require_apart(to, n, a, n);
  for (long long row = 0; row < walk.outer; ++row)
    for (long long column = 0; column < walk.inner; ++column)
      *next++ = x[first + row * walk.outer_stride + column * walk.inner_stride];
  call.write(to, y, n);
  call.charge(n, a.type);
}

void pad(Intrinsic intrinsic, Operand to, Operand a, Padding p, double value) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  const size_t row = size_t(p.channels) * p.width, n = row * p.height;
  if (!call.runs(n)) return;
  const size_t padded_row = row + p.channels * (size_t(p.left) + p.right);
  const size_t padded = padded_row * (size_t(p.top) + p.height + p.bottom);
  call.checked(to, padded, true);
  call.require_apart(to, padded, a, n);
  Number *x = call.read(a, n), *y = call.room(padded);
  std::fill_n(y, padded, Number{value, false});
  for (size_t i = 0; i < p.height; ++i)
    std::copy_n(x + i * row, row, y + (p.top + i) * padded_row + p.left * p.channels);
  call.write(to, y, padded);
  call.charge(padded, a.type);
}

void repeat_each(Operand to, Operand a, Operand repeats, unsigned n) {
  VectorCall call({"__extension", 592}, OKSIM_CALLER);
  if (!call.runs(n)) return;
  const Number *x = call.read(a, n), *times = call.read(repeats, n);
  std::vector<Number> y;
  for (size_t i = 0; i < n; ++i) y.insert(y.end(), size_t(call.used(times[i])), x[i]);
  if (!y.empty()) call.write(to, y.data(), y.size());
  call.charge(y.size(), a.type);
}

void copy_pieces(const char* name, void* to, const void* from, int direction, bool async,
                 Pieces p) {
  VectorCall call({name, 592}, OKSIM_CALLER);
  if (!call.runs(u64(p.count) * p.size)) return;
  const Space out = Space(direction % kSpaces), in = Space(direction / kSpaces);
  call.require(p.count <= 65535 && p.stride >= p.size,
               "the count is at most 65535, and the stride at least the size");
  call.require(std::max(out, in) != kSram,
               "it does not copy between SRAM and DRAM, or within SRAM");
  const Pipe pipe = std::min(out, in) <= kLdram ? kIo : kMove;
  const Manner manner{async ? pipe : kPipes};
  const Number* offsets =
      call.numbers_in(call.checked(p.offsets, p.count, false, kNram, manner), p.offsets.type);
  const Number* wanted = p.mask ? call.read_bits(p.mask, p.count, manner) : nullptr;
  size_t copied = 0;
  for (size_t i = 0; i < p.count; ++i) {
    if (wanted && !call.used(wanted[i])) continue;
    Copy c{{uintptr_t(to), p.size}, {uintptr_t(from), p.size}, call.site};
    (p.scatters ? c.from : c.to).start += i * p.stride;
    (p.scatters ? c.to : c.from).start += size_t(call.used(offsets[i]));
    start(c, out, in, pipe, async);
    ++copied;
  }
  charge_copy(pipe, async, copied * p.size, copied, call.site);
}

}  // namespace oksim
