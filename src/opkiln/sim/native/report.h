// The report: one JSON object a line, which report.py reads.
//
// A program appends to a file as it goes, so that a crash loses nothing. Inside Python the lines
// wait in a string. Code is named by offsets into the module; Python turns them into source lines.
#pragma once
#include <execinfo.h>

#include <mutex>
#include <set>
#include <tuple>

#include "module.h"

namespace oksim {

enum Severity { kWarning, kError };

inline std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (unsigned char c : text)
    result += c < 32 || c == '"' || c == '\\' ? format("\\u%04x", c) : std::string(1, c);
  return result + '"';
}

struct Finding {
  const char* kind;
  Severity severity;
  uintptr_t site = 0;            // a return address: what the finding is about
  uintptr_t other = 0;           // a second one; its line replaces "{other}" in the message
  bool is_empty_launch = false;  // a launch was refused because it has no blocks or tasks
};

struct Report {
  static constexpr int kMostFindings = 200;  // of each severity
  const Module* module = nullptr;
  const char* path = nullptr;
  std::string lines;
  std::string outer_frames;  // Those of the launch, for a kernel that has no line of the user's.
  std::set<std::tuple<const char*, Severity, uintptr_t, uintptr_t>> seen;
  int counts[2] = {};
  std::recursive_mutex mutex;  // Any thread of a launch may end it with a finding.

  void write(const std::string& line) {
    if (FILE* file = path ? fopen(path, "a") : nullptr) {
      fprintf(file, "%s\n", line.c_str());
      fclose(file);
    } else {
      lines += line + "\n";
    }
  }

  // The offset of the call that returns to `site`.
  u64 offset(uintptr_t site) const {
    return module && module->holds(site) ? site - 1 - module->bias : 0;
  }

  // True the first time: a fault in a loop is told once, and only then is its message worth making.
  bool is_new(const Finding& f) {
    return counts[f.severity] < kMostFindings &&
           seen.insert({f.kind, f.severity, f.site, f.other}).second;
  }

  // The offsets of `site` and of the calls that led here.
  std::string frames(uintptr_t site) const {
    void* callers[32];
    int depth = backtrace(callers, 32);
    std::string listed = std::to_string(offset(site));
    for (int i = 0; i < depth; ++i)
      if (u64 frame = offset(uintptr_t(callers[i]))) listed += ", " + std::to_string(frame);
    return listed;
  }

  void add(const Finding& finding, const std::string& message, const char* hint) {
    add(finding, message, hint, frames(finding.site) + outer_frames);
  }

  OKSIM_COLD void add(const Finding& finding, const std::string& message, const char* hint,
                      const std::string& frames) {
    std::lock_guard lock(mutex);
    ++counts[finding.severity];
    write(format(
        R"({"kind": "%s", "severity": "%s", "frames": [%s], "other": %llu, "empty_launch": %d, )"
        R"("message": %s, "hint": %s})",
        finding.kind, finding.severity == kError ? "error" : "warning", frames.c_str(),
        offset(finding.other), finding.is_empty_launch, quoted(message).c_str(),
        quoted(hint).c_str()));
  }

  std::string take() {
    seen.clear();
    counts[kWarning] = counts[kError] = 0;
    std::string taken;
    taken.swap(lines);
    return taken;
  }
};

inline Report report;

}  // namespace oksim
