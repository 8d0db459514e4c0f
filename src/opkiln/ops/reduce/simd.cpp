// Reductions on the CPU, with SIMD along whichever way memory runs.
//
// Short stretches are combined in the value's own type, and those results in a carry that for
// float is double, so the error does not grow with the length.
#include "simd.h"
#include "parallel.h"
#include "reduction.h"

namespace ok {

constexpr i64 kStretch = 8192;

// The textbook loop: one thread, one term after another.
template <class R>
void reduce_naive(R r) {
  for (i64 result = 0; result < r.kept.count; ++result) {
    auto offsets = r.kept.offsets(result);
    auto carry = promote<Carry<typename R::Value>>(R::identity());
    for (i64 i = 0; i < r.reduced.count; ++i)
      carry = R::combine(carry, promote<decltype(carry)>(r.term(offsets, i)));
    r.store(offsets[0], 0, promote<typename R::Value>(carry));
  }
}

template <class R, class W>
OK_INLINE typename R::Value reduce_run(typename R::Lift lift, const W* x, i64 n) {
  auto term = [=](i64 i, auto like) {
    // The processor's own prefetcher stops at the end of a page.
    if constexpr (kLoadsWholeLines) prefetch<4096>(x + i);
    return lift(load_like(like, x + i));
  };
  return fold(n, R::identity(), term, [](auto a, auto b) { return R::combine(a, b); });
}

// r.reduced has a position for each run of `length` terms, `step` apart.
template <class R>
void reduce_rows(R r, i64 parts, i64 length, i64 step) {
  using Value = typename R::Value;
  i64 terms = r.reduced.count * length, per_part = ceil_div(terms, parts);

  parallel_for(r.kept.count * parts, per_part / 2 + 8, [&](i64 begin, i64 end) {
    alignas(64) Wide<typename R::Input> buffer[kStretch];
    // A short row is one run, and skips the loop over runs and its carry.
    if (parts == 1 && terms == length && length <= kStretch) {
      for (i64 result = begin, n = length; result < end; ++result) {
        auto offsets = r.kept.offsets(result);
        r.store(offsets[0], 0,
                reduce_run<R>(r.lifter(offsets), read_run(r.x + offsets[1], step, n, buffer), n));
      }
      return;
    }
    for (i64 item = begin; item < end; ++item) {
      i64 part = parts > 1 ? item % parts : 0, last = smaller(terms, (part + 1) * per_part);
      auto offsets = r.kept.offsets(parts > 1 ? item / parts : item);
      auto lift = r.lifter(offsets);
      auto carry = promote<Carry<Value>>(R::identity());
      for (i64 term = part * per_part, n; term < last; term += n) {
        i64 run = term < length ? 0 : term / length, at = term - run * length;
        n = smaller(kStretch, smaller(length - at, last - term));
        auto* x =
            read_run(r.x + offsets[1] + r.reduced.offsets(run)[0] + at * step, step, n, buffer);
        carry = R::combine(carry, promote<Carry<Value>>(reduce_run<R>(lift, x, n)));
      }
      r.store(offsets[0], part, promote<Value>(carry));
    }
  });
}

// r.kept has a position for each strip of up to kStrip results, out of `breadth` side by side.
template <int kStrip, class R>
void reduce_columns(R r, i64 parts, i64 breadth, typename R::Offsets steps) {
  using Value = typename R::Value;
  constexpr int kAtOnce = 4, kPerCarry = 32;
  i64 strips = ceil_div<i64>(breadth, kStrip), per_part = ceil_div(r.reduced.count, parts);

  parallel_for(parts * r.kept.count, per_part * smaller<i64>(kStrip, breadth) / 2,
               [&](i64 begin, i64 end) {
    alignas(64) Wide<typename R::Input> buffers[kAtOnce][kStrip];
    alignas(64) Value totals[kStrip];
    alignas(64) Carry<Value> carries[kStrip];
    alignas(64) typename R::Lift lifts[kStrip];
    for (i64 item = begin; item < end; ++item) {
      i64 part = item / r.kept.count, strip = item % r.kept.count;
      i64 n = smaller<i64>(kStrip, breadth - strip % strips * kStrip);
      i64 term = part * per_part, last = smaller(r.reduced.count, term + per_part);
      auto offsets = r.kept.offsets(strip);
      auto read = [&](int k) {
        return read_run(r.x + offsets[1] + r.reduced.offsets(term + k)[0], steps[1], n, buffers[k]);
      };

      for (i64 i = 0; i < n; ++i) {
        carries[i] = promote<Carry<Value>>(R::identity());
        totals[i] = R::identity();
      }
      for (i64 i = 0; i < n; ++i) lifts[i] = r.lifter(offsets, steps, i);
      while (term < last) {
        i64 stop = smaller(last, term + kPerCarry);
        for (; term + kAtOnce <= stop; term += kAtOnce) {
          auto *a = read(0), *b = read(1), *c = read(2), *d = read(3);
          OK_SIMD for (i64 i = 0; i < n; ++i) {
            Value ab = R::combine(lifts[i](Value(a[i])), lifts[i](Value(b[i]))),
                  cd = R::combine(lifts[i](Value(c[i])), lifts[i](Value(d[i])));
            totals[i] = R::combine(totals[i], R::combine(ab, cd));
          }
        }
        for (; term < stop; ++term) {
          auto* a = read(0);
          OK_SIMD for (i64 i = 0; i < n; ++i) totals[i] =
              R::combine(totals[i], lifts[i](Value(a[i])));
        }
        for (i64 i = 0; i < n; ++i) {
          carries[i] = R::combine(carries[i], promote<Carry<Value>>(totals[i]));
          totals[i] = R::identity();
        }
      }
      for (i64 i = 0; i < n; ++i)
        r.store(offsets[0] + i * steps[0], part, promote<Value>(carries[i]));
    }
  });
}

}  // namespace ok
