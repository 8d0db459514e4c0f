// The macros of glog that Paddle's kernels use. No wheel has glog's headers, and a system's are of
// a later version than the glog inside Paddle's library, with which they do not link.
#pragma once
#include <iostream>
#include <sstream>
#include <stdexcept>

namespace opkiln_log {

enum Severity { kINFO, kWARNING, kERROR, kFATAL };

// It collects one message, and sends it as its statement ends. A fatal one fails the kernel's case.
class Message {
 public:
  explicit Message(Severity severity) : severity_(severity) {}
  ~Message() noexcept(false) {
    if (severity_ == kFATAL) throw std::runtime_error(text_.str());
    std::cerr << text_.str() << std::endl;
  }
  std::ostream& stream() { return text_; }

 private:
  Severity severity_;
  std::ostringstream text_;
};

}  // namespace opkiln_log

#define LOG_IF(severity, condition)                 \
  for (bool once = (condition); once; once = false) \
  ::opkiln_log::Message(::opkiln_log::k##severity).stream()
#define LOG(severity) LOG_IF(severity, true)
#define LOG_FIRST_N(severity, n) LOG(severity)

// Verbose messages are compiled, and never printed.
#define VLOG_IS_ON(level) false
#define VLOG(level) LOG_IF(INFO, false)

#define CHECK(condition) LOG_IF(FATAL, !(condition)) << "Check failed: " #condition " "
#define CHECK_EQ(a, b) CHECK((a) == (b))
#define CHECK_NE(a, b) CHECK((a) != (b))
#define CHECK_LT(a, b) CHECK((a) < (b))
#define CHECK_LE(a, b) CHECK((a) <= (b))
#define CHECK_GT(a, b) CHECK((a) > (b))
#define CHECK_GE(a, b) CHECK((a) >= (b))
