// The direct sum on the CPU: eight SIMD registers of outputs, and one broadcast for each tap.
#pragma once
#include "correlation.h"
#include "parallel.h"
#include "simd.h"

namespace ok {

constexpr i64 kTile = 2048;  // outputs at a time
constexpr i64 kChunk = 256;  // taps at a time; summing each by itself also limits rounding errors

// to[i] = row.sample(first + i) for i below n.
template <class Row, class W>
OK_INLINE void stage_samples(W* to, const Row& row, i64 first, i64 n) {
  i64 begin = smaller(n, larger<i64>(0, row.padding - first));
  i64 end = larger(begin, smaller(n, row.samples + row.padding - first));
  for (i64 i = 0; i < begin; ++i) to[i] = 0;
  if (end > begin)
    gather(to + begin, row.x + (first + begin - row.padding) * row.x_step, row.x_step, end - begin);
  for (i64 i = end; i < n; ++i) to[i] = 0;
}

// sums[i] += the terms of output first + i from the taps in [begin, end), for i below n <= kTile.
template <class Row, class Sum>
__attribute__((noinline)) void add_terms(Sum* sums, const Row& row, i64 first, i64 n, i64 begin,
                                         i64 end) {
  using W = decltype(row.tap(0));
  constexpr int kLanes = kSimdBytes / sizeof(W), kRegisters = 8, kBlock = kRegisters * kLanes;
  alignas(64) W x[kTile + kChunk], h[kChunk];
  for (i64 tap = begin; tap < end; tap += kChunk) {
    i64 taps = smaller(kChunk, end - tap);
    stage_samples(x, row, first + tap, ceil_div<i64>(n, kBlock) * kBlock + taps - 1);
    gather(h, row.h + tap * row.h_step, row.h_step, taps);
    if (4 * n < kBlock) {  // too few outputs to fill the registers, so SIMD goes along the taps
      for (i64 i = 0; i < n; ++i) {
        auto product = [&](i64 j, auto like) {
          return load_like(like, x + i + j) * load_like(like, h + j);
        };
        sums[i] += fold(taps, W(0), product, [](auto a, auto b) { return a + b; });
      }
      continue;
    }
    for (i64 i = 0; i < n; i += kBlock) {
      Simd<W> own[kRegisters] = {};
      for (i64 j = 0; j < taps; ++j) {
#pragma GCC unroll 8
        for (int r = 0; r < kRegisters; ++r)
          own[r] += load_simd<Simd<W>>(x + i + j + r * kLanes) * h[j];
      }
      alignas(64) W lanes[kBlock];
#pragma GCC unroll 8
      for (int r = 0; r < kRegisters; ++r) store_simd(lanes + r * kLanes, own[r]);
      OK_SIMD for (int l = 0; l < kBlock; ++l) sums[i + l] += lanes[l];
    }
  }
}

// Computes n <= kTile outputs from `first` on.
template <class C>
void correlate_tile(const C& c, const typename C::Row& row, i64 first, i64 n) {
  alignas(64) typename C::W sums[kTile];
  for (i64 i = 0; i < ceil_div<i64>(n, 128) * 128; ++i) sums[i] = 0;
  // Taps that would meet only padding are left out.
  add_terms(sums, row, first, n, larger<i64>(0, c.padding - first - n),
            smaller(c.taps, c.samples + c.padding - first));
  for (i64 i = 0; c.padding && i < n; ++i) {
    if (row.may_be_spoiled(first + i, c.taps, sums[i])) sums[i] = row.output(first + i, c.taps);
  }
  scatter(row.y + first * row.y_step, row.y_step, sums, n);
}

template <class C>
void correlate_direct(C c) {
  i64 tiles = ceil_div(c.outputs, kTile);
  parallel_for(c.batch.count * tiles, smaller(c.outputs, kTile) * (1 + c.taps / 8),
               [&](i64 begin, i64 end) {
    for (i64 item = begin; item < end; ++item) {
      i64 first = item % tiles * kTile;
      correlate_tile(c, c[item / tiles], first, smaller(kTile, c.outputs - first));
    }
  });
}

// The kernel's gradient has few outputs and very many taps. Each of `count` parts takes a share of
// the batch's taps and leaves a partial sum, and a reduction adds those up.
template <class C>
void correlate_kernel_grad(C c, typename C::W* parts, i64 count) {
  i64 tiles = ceil_div(c.outputs, kTile), all = c.batch.count * c.taps;
  parallel_for(count * tiles, all / count * (1 + smaller(c.outputs, kTile) / 8),
               [&](i64 begin, i64 end) {
    alignas(64) double sums[kTile];
    for (i64 item = begin; item < end; ++item) {
      i64 part = item / tiles, first = item % tiles * kTile, n = smaller(kTile, c.outputs - first);
      for (double& sum : sums) sum = 0;
      for (i64 at = all * part / count, stop = all * (part + 1) / count; at < stop;) {
        i64 tap = at % c.taps, taps = smaller(c.taps - tap, stop - at);
        add_terms(sums, c[at / c.taps], first, n, tap, tap + taps);
        at += taps;
      }
      for (i64 i = 0; i < n; ++i) parts[part * c.outputs + first + i] = sums[i];
    }
  });
}

// The textbook loop, on one thread.
template <class C>
void correlate_naive(C c) {
  for (i64 position = 0; position < c.batch.count; ++position) {
    auto row = c[position];
    for (i64 i = 0; i < c.outputs; ++i) row.set(i, row.output(i, c.taps));
  }
}

}  // namespace ok
