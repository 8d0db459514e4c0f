// The device's estimated clock, which events read. Operations take their turns and never overlap.
#pragma once
#include "cost.h"
#include "state.h"

namespace oksim {

class Timeline {
 public:
  // A program that reads events gets the rates from `opkiln run`, as a list of numbers.
  void start(const char* numbers) {
    char* rest = const_cast<char*>(numbers);
    for (double* rate = &rates_.processors; rate <= &rates_.sharpness; ++rate)
      *rate = strtod(rest, &rest);
    is_started_ = true;
  }
  bool is_started() const { return is_started_; }

  // Two events with nothing between them still differ, since programs divide by the difference.
  double read_us() { return is_busy_ = false, us_ += 1e-3; }

  void add_launch(const Effort& effort, const Geometry& geometry) {
    if (is_started_) add(estimate(effort, geometry, rates_).running);
  }

  // A fill, or a copy within the device.
  void add_traffic(double bytes) {
    if (is_started_) add(dram_us(bytes));
  }

  void add_library_bytes(double bytes) {
    if (is_started_) us_ += dram_us(bytes);
  }

  void add_transfer(double bytes, bool is_pinned) {
    if (is_started_) add(bytes / (is_pinned ? kPinnedBytesPerUs : kPageableBytesPerUs));
  }

  // A library's matrix product, of numbers with `bits` each.
  void add_product(double products, int bits) {
    const double each_cycle = bits == 64   ? rates_.double_lanes
                              : bits == 32 ? rates_.float_lanes
                                           : rates_.tensor_products * 16 / bits;
    if (is_started_)
      us_ +=
          products / (kLibraryEfficiency * each_cycle * rates_.processors * rates_.cycles_per_us);
  }

 private:
  // These three are assumed: PCIe 4.0 with 16 lanes, and a library's usual share of the peak.
  static constexpr double kPinnedBytesPerUs = 25e3, kPageableBytesPerUs = 10e3;
  static constexpr double kLibraryEfficiency = 0.8;
  Rates rates_{};
  double us_ = 0;
  bool is_started_ = false, is_busy_ = false;

  double dram_us(double bytes) const {
    return bytes / (rates_.dram_efficiency * rates_.dram_bytes_per_us);
  }

  // Work that is queued behind other work starts sooner than the first after an event.
  void add(double us) {
    us_ += us + (std::exchange(is_busy_, true) ? rates_.next_launch_us : rates_.launch_us);
  }
};

inline Timeline timeline;

}  // namespace oksim
