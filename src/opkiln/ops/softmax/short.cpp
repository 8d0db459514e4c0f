// Softmax of short rows that follow one another in memory, a batch of them at a time.
//
// A short row is a chain of steps that each wait for the last. So every step runs over the whole
// batch before the next, and the exponentials are taken as one run, with no regard for rows.
#include "elementary.h"
#include "parallel.h"
#include "places.h"
#include "simd.h"

namespace ok {

// A row as whole vectors. The last one reaches into the next row: a fold masks that part, and what
// is written there is put right when the next row has its turn.
template <class W>
struct ShortRow {
  static constexpr int kLanes = kSimdBytes / sizeof(W);
  using V = Simd<W>;
  i64 last;  // where the last vector starts
  decltype(V{} < V{}) inside;

  explicit ShortRow(i64 length) : last((length - 1) / kLanes * kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) inside[lane] = last + lane < length ? -1 : 0;
  }

  template <class Value, class Combine>
  OK_INLINE W fold(i64 start, W identity, Value value, Combine combine) const {
    V total = inside ? value(start + last) : V{} + identity;
    for (i64 i = start; i < start + last; i += kLanes) total = combine(total, value(i));
    return fold_lanes<W, kLanes>(total, combine);
  }

  template <class Value>
  OK_INLINE void write(W* to, i64 start, Value value) const {
    for (i64 i = start; i <= start + last; i += kLanes) store_simd(to + i, value(i));
  }
};

// rows.space has a position for each batch of up to `together` rows, out of `breadth` in a line.
template <int kBatch, class Rows>
void softmax_short(Rows rows, i64 breadth, i64 together) {
  using W = Wide<typename Rows::Stored>;
  using V = Simd<W>;
  constexpr int kLanes = ShortRow<W>::kLanes;
  const i64 length = rows.length, batches = ceil_div(breadth, together);

  parallel_for(rows.space.count, 2 * length * smaller(together, breadth), [&](i64 begin, i64 end) {
    alignas(64) W first[kBatch + kLanes], second[kBatch + kLanes], results[kBatch + kLanes];
    W folded[kBatch];
    const ShortRow<W> row(length);
    auto a = [&](i64 i) { return load_simd<V>(first + i); };
    auto b = [&](i64 i) { return load_simd<V>(second + i); };
    auto plus = [](auto p, auto q) { return p + q; };

    for (i64 position = begin; position < end; ++position) {
      auto batch = rows[position];
      i64 count = smaller(together, breadth - position % batches * together), n = count * length;
      auto read = [&](W* to, auto tensor) {
        gather(to, batch.start(tensor), 1, n);
        store_simd(to + n, V{});
      };
      auto fold_rows = [&](W identity, auto value, auto combine) {
        for (i64 r = 0; r < count; ++r) folded[r] = row.fold(r * length, identity, value, combine);
      };
      auto write_rows = [&](W* to, auto value) {
        for (i64 r = 0; r < count; ++r)
          row.write(to, r * length, [&, own = folded[r]](i64 i) { return value(i, own); });
      };

      read(first, kX);
      if constexpr (Rows::kInputs == 1) {
        fold_rows(-infinity<W>(), a, [](auto p, auto q) { return quick_max(p, q); });
        write_rows(second, [&](i64 i, W max) { return a(i) - max; });
        store_simd(second + n, V{});
        for (i64 i = 0; i < n; i += kLanes) store_simd(second + i, exp_without_overflow<W>(b(i)));
        fold_rows(0, b, plus);
        OK_SIMD for (i64 r = 0; r < count; ++r) folded[r] = 1 / folded[r];
        write_rows(results, [&](i64 i, W factor) { return b(i) * factor; });
      } else {
        read(second, kY);
        fold_rows(0, [&](i64 i) { return a(i) * b(i); }, plus);
        write_rows(results, [&](i64 i, W sum) { return b(i) * (a(i) - sum); });
      }
      scatter(batch.start(kOut), 1, results, n);
    }
  });
}

}  // namespace ok
