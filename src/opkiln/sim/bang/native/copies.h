// Copies, fills, and waiting for the pipes. An asynchronous copy moves its bytes at its sync.
#pragma once
#include "access.h"

namespace oksim {

inline bool is_written(const Span& span) {
  if (!span.region) return true;
  const Ranges& written = span.region->written;
  bool all = true;
  if (!written.covers(span.low(), span.high()))
    span.for_each_run([&](uintptr_t begin, uintptr_t end) { all &= written.covers(begin, end); });
  return all;
}

// Calls visit(to, from) for each piece.
template <class Visit>
void for_each_piece(const Copy& copy, Visit visit) {
  const Walk &out = copy.to.walk, &in = copy.from.walk;
  long long i = 0, j = 0;
  for (long long outer = 0; outer < out.outer; ++outer)
    for (long long inner = 0; inner < out.inner; ++inner) {
      visit(copy.to.start + outer * out.outer_stride + inner * out.inner_stride,
            copy.from.start + j * in.outer_stride + i * in.inner_stride);
      if (++i == in.inner) i = 0, ++j;
    }
}

inline void carry_out(const Copy& copy) {
  Region *to = copy.to.region, *from = copy.from.region;
  for (Region* region : {to, from})
    if (region) enter(*region, copy.site);
  size_t size = copy.to.size;
  bool is_whole = is_written(copy.from);
  for_each_piece(copy, [&](uintptr_t a, uintptr_t b) { memmove((void*)a, (void*)b, size); });
  if (!is_whole && (!to || to->space == kGdram)) tell_of_unwritten(*from, "stores", copy.site);
  if (!to) return;
  if (is_whole || to->space == kGdram) return copy.to.add_to(to->written);
  const Ranges source = from->written;
  for_each_piece(copy, [&](uintptr_t a, uintptr_t b) {
    to->written.remove(a, a + size);
    source.for_each(b, b + size, [&](uintptr_t begin, uintptr_t end) {
      to->written.add(begin - b + a, end - b + a);
    });
  });
  to->first_bad_read = from->first_bad_read ? from->first_bad_read : copy.site;
}

inline void check_form(const char* name, const Copy& c, int dimensions, bool uses_wram) {
  const Walk &out = c.to.walk, &in = c.from.walk;
  require(std::max({out.inner, out.outer, in.inner, in.outer}) <= 65536, "bad-argument", name,
          "a segnum is the number of pieces less one, from 0 to 65535", c.site);
  require(c.to.pieces() == c.from.pieces(), "bad-argument", name,
          "both sides must have the same number of pieces", c.site);
  require(dimensions != 2 || out.inner == 1 || out.inner_stride >= (long long)c.to.size,
          "bad-argument", name, "dst_stride must be at least size", c.site);
  require(!uses_wram || ((c.to.start | c.from.start) % 8 == 0 && c.to.size % 16 == 0), "misaligned",
          name, "with WRAM, addresses are multiples of 8 and the size is one of 16", c.site);
}

// Make a plain copy to or from WRAM into the strided one that it stands for.
inline void share_among_banks(const char* name, Span& wram, Span& other, uintptr_t site) {
  const Banks banks = banks_at(wram.start);
  require(wram.size % banks.count == 0, "misaligned", name,
          "a plain copy gives each of WRAM's banks the same number of bytes", site);
  other.size = wram.size /= banks.count;
  wram.walk = {(long long)banks.stride, (long long)banks.count};
  other.walk = {(long long)other.size, (long long)banks.count};
}

// Check a copy's two sides, and carry it out or leave it in its pipe until a sync.
inline void start(Copy c, Space out, Space in, Pipe pipe, bool async) {
  locate(c.from, in, "copies from", c.site);
  locate(c.to, out, "copies to", c.site);
  touch(c.from, false, {async ? pipe : kPipes}, c.site);
  touch(c.to, true, {async ? pipe : kPipes}, c.site);
  if (async && pipe != kCompute)
    running->pipes[pipe].copies.push_back(c);
  else
    carry_out(c);
}

inline void charge_copy(Pipe pipe, bool async, size_t bytes, size_t pieces, uintptr_t site) {
  if (!async) catch_up_with(kCompute);
  issue(pipe,
        pipe == kIo ? io_ns(launch.device(), bytes, pieces, running->is_memory_core())
                    : move_ns(bytes, pieces),
        site);
  LineCounts& line = counts.line(site);
  line.copies += 1, line.copied += bytes, line.pieces += pieces;
  if (!async && pipe == kIo) line.busy_ns += assumed::kIoLatencyNs;
  if (!async) catch_up_with(pipe);
}

inline size_t runs_in(const Span& span) {
  size_t runs = 0;
  span.for_each_run([&](uintptr_t, uintptr_t) { ++runs; });
  return runs;
}

void copy(void* to, const void* from, unsigned size, int direction, bool async, int dimensions,
          Walk destination, Walk source) {
  const uintptr_t site = OKSIM_CALLER;
  const char* name = async ? "__memcpy_async" : "__memcpy";
  require_kernel(name, site);
  const Space out = Space(direction % kSpaces), in = Space(direction / kSpaces);
  const bool far = std::min(out, in) <= kLdram;
  const bool for_memory_core = std::max(out, in) == kSram && launch.type != cnrtFuncTypeBlock;
  if (for_memory_core != running->is_memory_core() || !is_positive(size, name, site)) return;

  Copy c{{uintptr_t(to), size, destination}, {uintptr_t(from), size, source}, site};
  check_form(name, c, dimensions, out == kWram || in == kWram);
  const size_t bytes = c.to.bytes(), pieces = std::max(runs_in(c.to), runs_in(c.from));
  if (dimensions == 1 && out == kWram) share_among_banks(name, c.to, c.from, site);
  if (dimensions == 1 && in == kWram) share_among_banks(name, c.from, c.to, site);
  const Pipe pipe = far ? kIo : direction == NRAM2NRAM && dimensions == 1 ? kCompute : kMove;
  start(c, out, in, pipe, async);
  charge_copy(pipe, async, bytes, pieces, site);
}

void wait_for(unsigned pipes) {
  require_kernel("__sync", OKSIM_CALLER);
  for (Pipe pipe : {kIo, kMove, kCompute}) {
    if (!(pipes >> pipe & 1)) continue;
    Backlog& backlog = running->pipes[pipe];
    for (const Copy& c : backlog.copies) carry_out(c);
    backlog.copies.clear(), backlog.reads.clear(), backlog.writes.clear();
    catch_up_with(pipe);
  }
}

void fill(const char* name, Space space, Pipe pipe, void* to, unsigned count, const void* value,
          size_t size, Walk walk) {
  const uintptr_t site = OKSIM_CALLER;
  require_kernel(name, site);
  if (running->is_memory_core() != (space == kSram) || !is_positive(count * size, name, site))
    return;
  Span span{uintptr_t(to), count * size, walk};
  locate(span, space, "fills", site);
  touch(span, true, {pipe}, site);
  span.for_each_run([&](uintptr_t begin, uintptr_t end) {
    char* bytes = static_cast<char*>(memcpy((void*)begin, value, size));
    for (size_t done = size; done < end - begin; done *= 2)
      memcpy(bytes + done, bytes, std::min(done, end - begin - done));
  });
  if (span.region) span.add_to(span.region->written);
  if (space != kNram) {
    issue(kIo, io_ns(launch.device(), span.bytes(), runs_in(span), false), site);
    if (pipe == kPipes) catch_up_with(kIo);
    return;
  }
  issue(pipe, assumed::kVectorCallNs + vector_ns(span.bytes()), site);
  counts.line(site).vector_calls += 1, counts.line(site).vector_elements += count * span.pieces();
}

void move(void* to, const void* from, unsigned size, Walk destination, Walk source) {
  const uintptr_t site = OKSIM_CALLER;
  require_kernel("__bang_move", site);
  if (running->is_memory_core() || !is_positive(size, "__bang_move", site)) return;
  const Copy c{{uintptr_t(to), size, destination}, {uintptr_t(from), size, source}, site};
  check_form("__bang_move", c, 3, false);
  start(c, kNram, kNram, kCompute, true);
  issue(kCompute, assumed::kVectorCallNs + vector_ns(c.to.bytes()), site);
  counts.line(site).vector_calls += 1;
}

}  // namespace oksim
