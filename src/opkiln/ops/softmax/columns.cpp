// Softmax with SIMD across rows instead of along them: for rows that lie side by side in memory,
// and for rows too short to fill a register.
#include "elementary.h"
#include "parallel.h"
#include "places.h"
#include "simd.h"

namespace ok {

// rows.space has a position for each strip of up to kStrip rows, out of `breadth` side by side.
template <int kStrip, class Rows>
void softmax_columns(Rows rows, i64 breadth, Array<i64, Rows::kInputs + 1> across) {
  using T = typename Rows::Stored;
  using W = Wide<T>;
  i64 strips = ceil_div<i64>(breadth, kStrip);

  parallel_for(rows.space.count, 2 * rows.length * smaller<i64>(kStrip, breadth),
               [&](i64 begin, i64 end) {
    alignas(64) W buffers[3][kStrip], max[kStrip], factor[kStrip];
    alignas(64) double sum[kStrip];
    for (i64 position = begin; position < end; ++position) {
      auto row = rows[position];
      i64 n = smaller<i64>(kStrip, breadth - position % strips * kStrip);
      auto read = [&](auto t, i64 i) { return read_run(row.at(t, i), across[t], n, buffers[t]); };
      auto write = [&](i64 i, auto value) {
        write_run(row.at(kOut, i), across[0], n, buffers[0], value);
      };
      for (i64 c = 0; c < n; ++c) max[c] = -kLargest<W>, sum[c] = 0;

      if constexpr (Rows::kInputs == 1) {
        bool kept = is_direct<T>(across[0]);  // whether the exponentials can wait in the output
        for (i64 i = 0; i < rows.length; ++i) {
          const W* x = read(kX, i);
          OK_SIMD for (i64 c = 0; c < n; ++c) max[c] = quick_max(max[c], x[c]);
        }
        auto exponentials = [&](i64 i) __attribute__((noinline)) {
          const W* x = read(kX, i);
          W* e = kept ? reinterpret_cast<W*>(row.at(kOut, i)) : buffers[2];
          for_lanes<W>(n, [&](i64 c, auto like) {
            store_simd(e + c,
                       exp_without_overflow<W>(load_like(like, x + c) - load_like(like, max + c)));
          });
          return e;
        };
        for (i64 i = 0; i < rows.length; ++i) {
          const W* e = exponentials(i);
          OK_SIMD for (i64 c = 0; c < n; ++c) sum[c] += e[c];
        }
        for (i64 c = 0; c < n; ++c) factor[c] = 1 / W(sum[c]);
        for (i64 i = rows.length; i-- > 0;) {
          const W* e = kept ? read(kOut, i) : exponentials(i);
          write(i, [&](i64 c) { return e[c] * factor[c]; });
        }
      } else {
        for (i64 i = 0; i < rows.length; ++i) {
          const W *dy = read(kDy, i), *y = read(kY, i);
          OK_SIMD for (i64 c = 0; c < n; ++c) sum[c] += dy[c] * y[c];
        }
        for (i64 c = 0; c < n; ++c) factor[c] = sum[c];
        for (i64 i = rows.length; i-- > 0;) {
          const W *dy = read(kDy, i), *y = read(kY, i);
          write(i, [&](i64 c) { return y[c] * (dy[c] - factor[c]); });
        }
      }
    }
  });
}

}  // namespace ok
