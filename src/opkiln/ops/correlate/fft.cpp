// Long kernels through FFTs, a different one in each SIMD lane, so that no value ever has to move
// between lanes. fft.h has the method, and how it keeps float32 accuracy.
#include "fft.h"
#include "direct.h"

namespace ok {

template <class W>
struct Tables {
  Complex<W> turns[kPoints];      // e^(-2 pi i j / kPoints)
  Complex<W> spectra[][kPoints];  // each section of |h|, then each section of h
};

// Transforms `z`, using `spare` as well.
template <class V, class W>
__attribute__((noinline)) void fft(Complex<V>* z, Complex<V>* spare, const Complex<W>* turns) {
  Complex<V>*from = z, *to = spare;
  // Stockham's ordering: each pass leaves its results where the next reads them in order. The last
  // pass reads and writes the same places, so it can end in `z`.
#pragma GCC unroll 1
  for (int done = 1; done < kPoints; done *= 16) {
    if (done == 256) to = from;
    for (int t = 0; t < 256; ++t) {
      Complex<V> points[16];
      int low = t & (done - 1), high = t - low;
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j) points[j] = from[t + 256 * j];
      dft16<W>(points);
#pragma GCC unroll 16
      for (int j = 0; j < 16; ++j)
        to[16 * high + low + done * j] = times(points[j], turns[high * j]);
    }
    Complex<V>* filled = to;
    to = from;
    from = filled;
  }
}

template <class C>
void correlate_fft(C c, Tables<typename C::W>* tables) {
  using W = typename C::W;
  constexpr int kLanes = smaller(kSimdBytes, 32) / sizeof(W), kStretches = 2 * kLanes;
  using V = Simd<W, kLanes>;
  // Point i of stretch s is at[i][s]: the real parts' lanes, and then the imaginary parts'.
  union Points {
    Complex<V> z[kPoints];
    W at[kPoints][kStretches];
  };
  Sections sections(c.taps);

  for (int j = 0; j < kPoints; ++j) {
    double angle = -6.283185307179586 * j / kPoints;
    tables->turns[j] = {W(__builtin_cos(angle)), W(__builtin_sin(angle))};
  }
  parallel_for(ceil_div(2 * sections.count, kLanes), 16 * kPoints, [&](i64 begin, i64 end) {
    Points points, spare;
    for (int first = begin * kLanes; first < end * kLanes; first += kLanes) {
      int lanes = smaller(kLanes, 2 * sections.count - first);
      for (Complex<V>& point : points.z) point.real = point.imag = V{};
      for (int lane = 0; lane < lanes; ++lane) {
        auto row = c[0];
        i64 tap = (first + lane) % sections.count * sections.taps;
        for (int i = 0; i < sections.taps && tap + i < c.taps; ++i) {
          points.at[i][lane] =
              first + lane < sections.count ? magnitude(row.tap(tap + i)) : row.tap(tap + i);
        }
      }
      fft(points.z, spare.z, tables->turns);
      for (int i = 0; i < kPoints; ++i) {
        for (int lane = 0; lane < lanes; ++lane)
          tables->spectra[first + lane][i] = {points.at[i][lane], points.at[i][kLanes + lane]};
      }
    }
  });

  W gain = 0;
  for (int s = 0; s < sections.count; ++s) gain += tables->spectra[s][0].real;

  // Stretches are paired within a row, so that rows of very different loudness never share a
  // transform.
  i64 pairs = ceil_div<i64>(c.outputs, 2 * sections.hop), all = c.batch.count * pairs;
  parallel_for(ceil_div<i64>(all, kLanes), 64 * kPoints, [&](i64 begin, i64 end) {
    Points points, spare, sizes, results;
    auto lines = reinterpret_cast<W(*)[kPoints]>(&spare);
    for (i64 group = begin; group < end; ++group) {
      typename C::Row rows[kStretches];
      i64 firsts[kStretches];
      for (int s = 0; s < kStretches; ++s) {
        i64 pair = group * kLanes + s % kLanes;
        rows[s] = c[smaller(pair, all - 1) / pairs];
        firsts[s] = pair < all ? (pair % pairs * 2 + s / kLanes) * sections.hop : c.outputs;
      }

      // The inverse transform of X conj(H) is the conjugate of the forward transform of conj(X) H.
      for (int pass = 0; pass < 2 * sections.count; ++pass) {
        bool is_signed = pass >= sections.count;
        int section = pass % sections.count;
        for (int s = 0; s < kStretches; ++s)
          stage_samples(lines[s], rows[s], firsts[s] + section * sections.taps, kPoints);
        constexpr int kLine = 64 / sizeof(W);
        for (int from = 0; from < kPoints; from += kLine) {
          for (int s = 0; s < kStretches; ++s) {
            for (int i = from; i < from + kLine; ++i)
              points.at[i][s] = is_signed ? lines[s][i] : magnitude(lines[s][i]);
          }
        }
        fft(points.z, spare.z, tables->turns);
        Complex<V>* sums = is_signed ? results.z : sizes.z;
        for (int i = 0; i < kPoints; ++i) {
          auto product =
              times(Complex<V>{points.z[i].real, -points.z[i].imag}, tables->spectra[pass][i]);
          sums[i] = section ? sums[i] + product : product;
        }
        if (section + 1 == sections.count) fft(sums, spare.z, tables->turns);
      }

      V loudest = {};
      for (auto size : sizes.z) loudest = max_or_nan(loudest, max_or_nan(size.real, -size.imag));
      constexpr int kRedo = 64;
      for (int from = 0; from < sections.hop; from += kRedo) {
        for (int s = 0; s < kStretches; ++s) {
          W sign = s < kLanes ? 1 : -1,
            quietest = quietest_trusted<W>(loudest[s % kLanes], gain, c.taps), line[kRedo];
          i64 first = firsts[s] + from,
              n = smaller<i64>(smaller(kRedo, sections.hop - from), c.outputs - first);
          bool trusted = true;
          for (int i = 0; i < n; ++i) {
            trusted &= sign * sizes.at[from + i][s] >= quietest;
            line[i] = sign / kPoints * results.at[from + i][s];
          }
          if (!trusted)
            correlate_tile(c, rows[s], first, n);
          else if (n > 0)
            scatter(rows[s].y + first * c.y_step, c.y_step, line, n);
        }
      }
    }
  });
}

}  // namespace ok
