// The devices, and the model of time. docs/bang.md explains it.
#pragma once
#include <algorithm>

#include "opkiln_sim/abi.h"

namespace oksim {

constexpr int kCoresPerCluster = 4, kWidestUnion = 8, kMemoryCoreId = 0x80;
constexpr unsigned kLargestDim = 65535;
constexpr size_t kLeftToCompiler = 128 << 10;  // of NRAM, by the habit of the vendor's library

// Published facts.
struct Device {
  int arch, clusters;
  size_t nram, wram, sram;
  double dram_bytes_per_ns;

  int cores() const { return clusters * kCoresPerCluster; }
  size_t capacity(Space space) const {
    return space == kNram ? nram : space == kWram ? wram : sram;
  }
};
constexpr Device kMtp592{592, 12, 512 << 10, 512 << 10, 2 << 20, 2048};
constexpr Device kMtp372{372, 8, 768 << 10, 1 << 20, 4 << 20, 307.2};
inline const Device& device_for(int arch) { return arch == 372 ? kMtp372 : kMtp592; }

// Not published and not measured: plausible sizes, so that the estimate ranks alternatives.
namespace assumed {

constexpr double kLaunchNs = 3000, kTaskNs = 200, kBarrierNs = 200;
constexpr double kIoCopyNs = 30, kIoPieceNs = 2;  // for each copy, and each of its pieces
constexpr double kIoLatencyNs = 500;              // during which the pipe goes on to the next copy
constexpr double kCoreShare = 1.5;  // what a core alone can draw, over its even share of DRAM
constexpr double kMoveLatencyNs = 50, kMovePieceNs = 0.25, kMoveBytesPerNs = 128;
constexpr double kVectorCallNs = 20, kVectorBytesPerNs = 512, kTranscendentalSlowdown = 2;
constexpr size_t kPoolLaneBytes = 32;  // a pool takes whole multiples of so many bytes of channels
constexpr double kProductsPerNs = 1024;  // in the matrix unit
constexpr double kScalarOnChipNs = 5, kScalarGdramNs = 200;
constexpr size_t kCoreKhz = 1000000, kBusBits = 1024;  // Only queries of the device see these.
constexpr double kHostBytesPerNs = 16;                 // cnrtMemcpy

}  // namespace assumed

inline double io_ns(const Device& device, double bytes, double pieces, bool memory_core) {
  double rate = assumed::kCoreShare * device.dram_bytes_per_ns / device.cores();
  rate *= memory_core ? kCoresPerCluster : 1;
  return assumed::kIoCopyNs + std::max(bytes / rate, pieces * assumed::kIoPieceNs);
}

inline double move_ns(double bytes, double pieces) {
  return assumed::kMoveLatencyNs +
         std::max(bytes / assumed::kMoveBytesPerNs, pieces * assumed::kMovePieceNs);
}

inline double vector_ns(double bytes) { return bytes / assumed::kVectorBytesPerNs; }

}  // namespace oksim
