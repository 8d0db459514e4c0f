// The cost model and the caches, without the simulator. cost.py builds this for Python.
#include "caches.h"

namespace oksim {

OKSIM_EXPORT void oksim_estimate(const Effort* effort, const Geometry* geometry, const Rates* rates,
                                 Times* times) {
  *times = estimate(*effort, *geometry, *rates);
}

// Triton's interpreter tells these two of its launches and accesses.
static Caches caches;

OKSIM_EXPORT void oksim_begin_launch(const Geometry* geometry, const double* sizes) {
  caches.begin_launch(*geometry, sizes[0], sizes[1], sizes[2], sizes[3]);
}

// The addresses are sorted. Returns the furthest level that any of them reached.
OKSIM_EXPORT int oksim_touch(u32 block, u32* clock, const u64* addresses, int count, int width,
                             bool writes, Effort* effort) {
  Caches::Level level = Caches::kL1;
  for (int i = 0; i < count;) {
    const u64 sector = addresses[i] / 32;
    u32 mask = 0;
    for (; i < count && addresses[i] / 32 == sector; ++i)
      mask |= ((1u << width) - 1) << addresses[i] % 32;
    level = std::max(level, caches.touch(block, *clock, sector, mask, writes, *effort));
  }
  return level;
}

}  // namespace oksim
