// The BANG C simulator's runtime, and the ways in: from `opkiln run`, from a program that the
// stand-in for cncc has built, and from Python.
#include <dlfcn.h>
#include <sys/wait.h>

#include "api.h"
#include "elementwise.h"
#include "rearrangements.h"
#include "reductions.h"
#include "signals.h"
#include "windows.h"

namespace oksim {

// Only Python can turn a report into source lines. So if a program that runs on its own has
// findings, it hands them to the stand-in, which lies in the `bin` beside this library's folder.
inline void print_findings() {
  if (!report.counts[kWarning] && !report.counts[kError]) return;
  Dl_info library;
  dladdr((void*)print_findings, &library);
  std::string folder = library.dli_fname;
  std::string stand_in = folder.substr(0, folder.rfind('/')) + "/../bin/cncc";
  if (access(stand_in.c_str(), X_OK)) return;
  std::string program = report.module ? report.module->path : "/proc/self/exe";
  if (program == "/proc/self/exe") program = format("/proc/%d/exe", getpid());
  FILE* lines = tmpfile();
  if (!lines) return;
  fputs(report.lines.c_str(), lines), rewind(lines), fflush(nullptr);
  if (pid_t child = fork()) {
    waitpid(child, nullptr, 0);
    if (report.counts[kError]) _exit(1);
  } else {
    dup2(fileno(lines), 0);
    execl(stand_in.c_str(), "cncc", "--print-findings", program.c_str(), nullptr);
    _exit(1);
  }
}

const bool is_program = [] {
  const char* settings = getenv("OPKILN_SIM_SETTINGS");
  int check;
  if (!settings || sscanf(settings, "%d %*d %llu", &check, &seed) != 2)
    return atexit(print_findings), false;
  checking = check;
  report.path = getenv("OPKILN_SIM_REPORT");
  setvbuf(stdout, nullptr, _IOLBF, 0);
  report_signals();
  atexit([] { counts.write(); });
  return true;
}();

OKSIM_EXPORT void oksim_set_options(bool check, bool, u64 order) { checking = check, seed = order; }

// Memory that PyTorch owns.
OKSIM_EXPORT void oksim_lend(uintptr_t start, size_t size, const char* name, bool initialized) {
  Region& region = memory.add(start, size, name);
  if (initialized) region.written.add(start, start + size);
}

// Device memory that is no allocation yet: parts of it may be lent, and host code may touch none.
OKSIM_EXPORT uintptr_t oksim_reserve(size_t size) {
  Region* region = memory.allocate(size);
  uintptr_t start = region ? region->start : 0;
  memory.allocations.erase(start);
  return start;
}

OKSIM_EXPORT void oksim_take_back(uintptr_t start) { memory.allocations.erase(start); }

OKSIM_EXPORT void oksim_fill(void* start, int byte, size_t size) {
  memset(start, byte, size);
  if (Region* region = memory.near(uintptr_t(start)))
    region->written.add(uintptr_t(start), uintptr_t(start) + size);
}

// The report since the last call. A fault does not outlive it, as it would on a device.
OKSIM_EXPORT const char* oksim_take_report() {
  static std::string taken;
  last_error = queue_error = sticky_error = cnrtSuccess;
  flush_output();
  counts.write();
  taken = report.take();
  return taken.c_str();
}

}  // namespace oksim
