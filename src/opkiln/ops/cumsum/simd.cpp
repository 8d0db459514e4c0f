// Scans on the CPU. As in PyTorch, floats are carried in double.
#include "simd.h"
#include "parallel.h"
#include "scan.h"

namespace ok {

// The textbook loop. Each addition waits for the one before.
template <class S>
void scan_naive(S scan) {
  for (i64 position = 0; position < scan.space.count; ++position) {
    auto row = scan[position];
    Carry<typename S::Value> sum = 0;
    for (i64 i = 0; i < scan.length; ++i) row.set(i, sum += row.get(i));
  }
}

// Four elements are summed among themselves first, so only one addition in four is in the chain.
template <class Row, class Sum>
OK_INLINE void scan_piece(Row row, i64 i, i64 end, Sum sum) {
  for (; i + 4 <= end; i += 4) {
    Sum a = row.get(i), b = a + row.get(i + 1), c = b + row.get(i + 2), d = c + row.get(i + 3);
    row.set(i, sum + a);
    row.set(i + 1, sum + b);
    row.set(i + 2, sum + c);
    row.set(i + 3, sum += d);
  }
  for (; i < end; ++i) row.set(i, sum += row.get(i));
}

// A few long rows are cut into `pieces` each, whose totals are found first, in parallel.
template <class S>
void scan_rows(S scan, i64 pieces, Carry<typename S::Value>* totals) {
  using Sum = Carry<typename S::Value>;
  constexpr i64 kStretch = 4096;
  i64 per_piece = ceil_div(scan.length, pieces), items = scan.space.count * pieces;

  if (pieces > 1) {
    parallel_for(items, per_piece, [&](i64 begin, i64 end) {
      alignas(64) Wide<typename S::Input> buffer[kStretch];
      for (i64 item = begin; item < end; ++item) {
        auto row = scan[item / pieces];
        i64 last = smaller(scan.length, (item % pieces + 1) * per_piece);
        totals[item] = 0;
        for (i64 i = item % pieces * per_piece; i < last; i += kStretch) {
          i64 n = smaller(kStretch, last - i), lowest = S::kBackwards ? i + n - 1 : i;
          auto* x = read_run(row.x + lowest * row.x_step, scan.x_step, n, buffer);
          auto terms = [=](i64 j, auto like) { return load_like(like, x + j); };
          totals[item] += fold(n, Sum(0), terms, [](auto a, auto b) { return a + b; });
        }
      }
    });
    for (i64 item = 0; item < items; ++item) totals[item] += item % pieces ? totals[item - 1] : 0;
  }
  parallel_for(items, 2 * per_piece, [&](i64 begin, i64 end) {
    for (i64 item = begin; item < end; ++item) {
      i64 piece = pieces > 1 ? item % pieces : 0,
          last = smaller(scan.length, (piece + 1) * per_piece);
      scan_piece(scan[pieces > 1 ? item / pieces : item], piece * per_piece, last,
                 piece ? totals[item - 1] : Sum(0));
    }
  });
}

// SIMD across rows that lie side by side. scan.space has a position for each strip of them.
template <int kStrip, class S>
void scan_columns(S scan, i64 breadth, i64 y_across, i64 x_across) {
  i64 strips = ceil_div<i64>(breadth, kStrip);
  parallel_for(scan.space.count, scan.length * smaller<i64>(kStrip, breadth),
               [&](i64 begin, i64 end) {
    alignas(64) Wide<typename S::Input> inputs[kStrip];
    alignas(64) typename S::Value outputs[kStrip];
    alignas(64) Carry<typename S::Value> sums[kStrip];
    for (i64 position = begin; position < end; ++position) {
      auto row = scan[position];
      i64 n = smaller<i64>(kStrip, breadth - position % strips * kStrip);
      for (i64 c = 0; c < n; ++c) sums[c] = 0;
      for (i64 i = 0; i < scan.length; ++i) {
        auto* x = read_run(row.x + i * row.x_step, x_across, n, inputs);
        write_run(row.y + i * row.y_step, y_across, n, outputs,
                  [&](i64 c) { return sums[c] += x[c]; });
      }
    }
  });
}

}  // namespace ok
