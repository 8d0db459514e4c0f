// The checks that copies, vector calls and scalar accesses share.
#pragma once
#include <deque>

#include "banks.h"
#include "counts.h"
#include "host_guard.h"
#include "races.h"
#include "tracing.h"

namespace oksim {

inline std::deque<Module> modules;

// __mlu_device__ and __mlu_const__ variables are the module's own data.
inline bool is_in_a_module(uintptr_t address) {
  static const Module runtime = Module::around(&launch);
  return runtime.holds(address) || std::any_of(modules.begin(), modules.end(),
                                               [&](auto& module) { return module.holds(address); });
}

// Give the running core its own contents of an on-chip variable.
inline void enter(Region& region, uintptr_t site) {
  if (region.space == kGdram) return;
  if (region.space == kSram && launch.type == cnrtFuncTypeBlock)
    fail({"bad-launch", kError, site}, "uses the SRAM variable " + region.name + " in a Block task",
         "only Union tasks have SRAM; launch with cnrtFuncTypeUnion1");
  if (region.owner < 0 && !std::count(launch.variables.begin(), launch.variables.end(), &region))
    launch.variables.push_back(&region);
  region.hand_to(region.space == kSram ? running->cluster : running->index);
}

// Find the span's region. It must lie inside, and in `space` unless that is kSpaces.
inline void locate(Span& span, Space space, const char* action, uintptr_t site) {
  uintptr_t begin = span.low(), end = span.high();
  Region* region = memory.near(span.start);
  if (!region || !region->holds(begin, end)) {
    if (space == kGdram && is_in_a_module(begin) && is_in_a_module(end - 1)) return;
    if (on_running_stack(span.start))
      fail(
          {"out-of-bounds", kError, site}, action + std::string(" a local variable"),
          "locals live on the stack, which copies and vector calls cannot use; declare it __nram__");
    if (!region)
      fail({"out-of-bounds", kError, site},
           format("%s %zu bytes at 0x%zx, which is not device memory", action, end - begin, begin),
           "pass memory from cnrtMalloc, not a pointer to the host's");
    fail({"out-of-bounds", kError, site}, action + (" " + place(begin, end, *region)),
         region->freed ? "free it only after its last use"
                       : "check the last tile too. Copies count bytes, vector calls count "
                         "elements, and a strided copy moves segnum + 1 pieces");
  }
  if (space != kSpaces && space != region->space)
    fail({"out-of-bounds", kError, site},
         format("%s %s, where %s is needed", action, place(begin, end, *region).c_str(),
                kSpaceNames[space]),
         "vector calls work on NRAM alone, and a copy's direction must name both of its sides");
  enter(*(span.region = region), site);
  host_guard.open(begin, end);
  if (space != kWram) return;
  notice_banks(span);
  check_share_of_banks(span, action, site);
}

// An access against what the core's pipes still have to do. `own` is the pipe that it queues in.
inline void check_backlog(const Span& span, bool writes, Pipe own, uintptr_t site) {
  for (Pipe pipe : {kIo, kMove, kCompute}) {
    const Backlog& backlog = running->pipes[pipe];
    // Only an asynchronous copy does not wait for vector calls by itself.
    if (pipe == own || (pipe == kCompute && own == kPipes)) continue;
    bool early = span.touches(backlog.writes);
    if (!early && !(writes && span.touches(backlog.reads))) continue;
    uintptr_t other = backlog.last_site;
    for (const Copy& copy : backlog.copies) {
      const Span& side = early ? copy.to : copy.from;
      if (side.low() < span.high() && span.low() < side.high()) other = copy.site;
    }
    tell({"missing-sync", pipe == kCompute ? kWarning : kError, site, other},
         [&] {
      return format("%s %s, which the %s {other} may still be %s", writes ? "writes" : "reads",
                    place(span.low(), span.high(), *span.region).c_str(),
                    pipe == kCompute ? "vector calls up to" : "asynchronous copy at",
                    early ? "writing" : "reading");
    },
         pipe == kIo     ? "put __sync_io() or __sync() between them"
         : pipe == kMove ? "put __sync_move() or __sync() between them"
                         : "put __sync_compute() or __sync() between them");
  }
}

struct Manner {
  Pipe pipe = kPipes;  // none: the core waits for it
  bool atomic = false, scalar = false;
};

// Count and check an access to a span that has been located.
inline void touch(const Span& span, bool writes, Manner manner, uintptr_t site) {
  Space space = span.region ? span.region->space : kGdram;
  if (space == kGdram) counts.add_gdram(span, writes, site);
  if (!span.region) return;
  if (writes && space != kGdram) span.region->dirty(span.low(), span.high());
  if (!checking) return;
  check_backlog(span, writes, manner.pipe, site);
  if (space == kGdram || space == kSram)
    (space == kGdram ? gdram_races : sram_races[running->cluster])
        .visit(span, writes, manner.atomic, manner.scalar, site);
  if (manner.pipe == kPipes) return;
  Backlog& backlog = running->pipes[manner.pipe];
  span.add_to(writes ? backlog.writes : backlog.reads);
  backlog.last_site = site;
}

// Computing on unwritten bytes is harmless and common: a whole tile is often processed for the sake
// of its first part. So they are followed, and told of only when they come to matter.
inline void tell_of_unwritten(const Region& region, const char* use, uintptr_t site) {
  if (!checking || (running->is_memory_core() && region.space == kNram)) return;
  uintptr_t origin = region.first_bad_read;
  const char* hint =
      origin && origin == short_of_weights ? kBanksHint
      : region.space == kGdram
          ? "new device memory is undefined: fill it with cnrtMemset or cnrtMemcpy"
      : region.space == kSram
          ? "copies between GDRAM and SRAM run on the memory core only; follow them with __sync_cluster()"
          : "on-chip memory starts undefined in every task: fill it first, as __bang_write_value "
            "does, and mind the tail of the last tile";
  tell({"uninitialized", kError, origin ? origin : site, origin ? site : 0}, [&] {
    return origin
               ? format("reads memory that nothing has written, and at {other} %s the result", use)
               : format("%s bytes of %s that nothing has written", use, region.name.c_str());
  }, hint);
}

inline void check_scalar(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  Span span{address, size};
  locate(span, kSpaces, writes ? "writes" : "reads", site);
  Region& region = *span.region;
  if (region.space == kWram)
    fail({"out-of-bounds", kError, site},
         "makes a scalar access to the WRAM variable " + region.name,
         "only copies and the matrix unit reach WRAM");
  touch(span, writes, {kPipes, false, true}, site);
  bool is_unwritten = !region.written.touches(address, address + size);
  if (writes) {
    region.written.add(address, address + size);
  } else if (is_unwritten && running->is_memory_core() && region.space == kNram) {
    // The memory core has no NRAM. Zeros keep its pass through the scalar code harmless.
    region.dirty(address, address + size);
    memset(region.at(address), 0, size);
  } else if (is_unwritten && !running->pipes[kIo].writes.touches(address, address + size)) {
    tell_of_unwritten(region, "reads", site);
  }
  bool is_far = region.space == kGdram || region.space == kLdram;
  double ns = is_far ? assumed::kScalarGdramNs : assumed::kScalarOnChipNs;
  LineCounts& line = counts.line(site);
  line.scalar_gdram += region.space == kGdram, line.busy_ns += ns;
  if (!is_far) catch_up_with(kCompute);
  running->now += ns;
}

__attribute__((noinline)) inline void on_rare_access(uintptr_t address, size_t size, bool writes,
                                                     uintptr_t site) {
  if (in_kernel()) {
    bool is_own = address - uintptr_t(launch.call.parameters) < 4096;
    if (!is_own && (memory.is_device(address) || !is_in_a_module(address)))
      check_scalar(address, size, writes, site);
  } else {
    report.add({"out-of-bounds", kError, site},
               writes ? "host code writes device memory" : "host code reads device memory",
               "copy it with cnrtMemcpy");
    exit(1);
  }
}

OKSIM_INLINE void on_access(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  if (in_kernel() ? !on_running_stack(address) : memory.is_device(address))
    on_rare_access(address, size, writes, site);
}

inline void on_volatile(uintptr_t address, size_t size, bool writes, uintptr_t site) {
  on_access(address, size, writes, site);
}

// The compiler's checks of alignment and array indices. The checks above make the second needless.
OKSIM_EXPORT void __ubsan_handle_out_of_bounds(const void*, uintptr_t) {}
OKSIM_EXPORT void __ubsan_handle_type_mismatch_v1(const void*, uintptr_t) {}

inline void require_kernel(const char* name, uintptr_t site) {
  if (!in_kernel())
    fail({"bad-launch", kError, site}, format("calls %s, which only a kernel can", name),
         "launch a __mlu_entry__ function with <<<dim, type, queue>>>");
}

inline void require_arch(Intrinsic intrinsic, uintptr_t site) {
  require_kernel(intrinsic.name, site);
  if (launch.call.arch < intrinsic.since)
    fail({"unsupported", kError, site},
         format("calls %s, which for these types mtp_%d lacks", intrinsic.name, launch.call.arch),
         "it came with mtp_592. On mtp_372 sum with __bang_sumpool or __bang_reduce_sum, divide "
         "with __bang_recip and __bang_mul, and compute in float");
}

void refuse_assembly(const char* text) {
  fail(
      {"unsupported", kError, OKSIM_CALLER}, format("reaches the inline assembly `%s`", text),
      "the simulator runs sync, fuse, div.scalar, findlast1, index.vvr and gather.vector; write any "
      "other with intrinsics");
}

void require_space(const char* name, Space space, const void* address, size_t size) {
  require_kernel(name, OKSIM_CALLER);
  Span span{uintptr_t(address), size};
  locate(span, space, "accesses", OKSIM_CALLER);
}

bool is_off_chip(const void* address) {
  const Region* region = memory.near(uintptr_t(address));
  return region ? region->space <= kLdram : is_in_a_module(uintptr_t(address));
}

inline bool is_positive(u64 count, const char* name, uintptr_t site) {
  if (!count)
    tell({"input-range", kWarning, site}, [&] {
      return format("calls %s with a count of 0", name);
    }, "the hardware needs a count above 0; guard an empty tail with if (n > 0)");
  return count;
}

inline void require(bool holds, const char* kind, const char* name, const char* rule,
                    uintptr_t site) {
  if (!holds) fail({kind, kError, site}, format("calls %s against its rule: %s", name, rule), "");
}

}  // namespace oksim
