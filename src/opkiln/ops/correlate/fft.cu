// Long kernels through an FFT in shared memory: about 200 flops a sample, whatever the length.
// fft.h has the method, and how it keeps float32 accuracy.
#include "collective.cuh"
#include "correlation.h"
#include "fft.h"

namespace ok {

constexpr int kFftThreads = kPoints / 16;

struct alignas(8) Point : Complex<float> {};

// One block's transform. Before and after, z[j] of thread t is point t + 256 j.
class BlockFft {
 public:
  OK_INLINE BlockFft() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sincospif(-2.0f / kPoints * (threadIdx.x << 2 * i), &outer_[i].imag, &outer_[i].real);
      sincospif(-2.0f / 256 * (threadIdx.x % 16 << 2 * i), &inner_[i].imag, &inner_[i].real);
    }
  }

  OK_INLINE void operator()(Complex<float> (&z)[16]) {
    // The padding keeps both exchanges free of bank conflicts.
    __shared__ Point shared[16][kFftThreads + 1];
    int high = threadIdx.x / 16, low = threadIdx.x % 16;
    auto exchange = [&](auto to, auto from) {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < 16; ++j) *to(j) = {z[j]};
      __syncthreads();
#pragma unroll
      for (int j = 0; j < 16; ++j) z[j] = Point(*from(j));
    };
    dft16<float>(z);
    turn(z, outer_);
    exchange([&](int j) { return &shared[j][threadIdx.x]; },
             [&](int j) { return &shared[high][16 * j + low]; });
    dft16<float>(z);
    turn(z, inner_);
    exchange([&](int j) { return &shared[low][16 * j + high]; },
             [&](int j) { return &shared[j][threadIdx.x]; });
    dft16<float>(z);
  }

 private:
  // z[j] *= w^j. Powers come from exact w and w^4, so none is many roundings off.
  static OK_INLINE void turn(Complex<float> (&z)[16], Complex<float> (&exact)[2]) {
    // The compiler would keep all 30 powers for the next transform, and spill. Adding a zero that
    // it cannot see through makes it work them out again.
#pragma unroll
    for (auto& w : exact) w = w + Complex<float>{float(blockIdx.z), float(blockIdx.z)};
    Complex<float> powers[16];
#pragma unroll
    for (int j = 1; j < 16; ++j) {
      int rest = j % 4 && j > 4 ? j % 4 : j < 4 ? 1 : 4;
      powers[j] = j == rest ? exact[j / 4] : times(powers[j - rest], powers[rest]);
      z[j] = times(z[j], powers[j]);
    }
  }

  Complex<float> outer_[2], inner_[2];
};

struct Loudest {
  static OK_INLINE float combine(float a, float b) { return max_or_nan(a, b); }
};

// Block (s, 0) gives the spectrum of section s of |h|, and block (s, 1) that of h. On the side
// they clear the marks for `correlate_tiled`.
template <class C>
__global__ void __launch_bounds__(kFftThreads)
    correlate_spectra(C c, Point* spectra, u32* redo, i64 marks) {
  Sections sections(c.taps);
  auto row = c[0];
  Complex<float> z[16];
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    int i = threadIdx.x + kFftThreads * j, tap = blockIdx.x * sections.taps + i;
    float h = i < sections.taps && tap < c.taps ? row.tap(tap) : 0;
    z[j] = {blockIdx.y ? h : magnitude(h), 0};
  }
  int block = blockIdx.y * gridDim.x + blockIdx.x;
  for (i64 i = block * kFftThreads + threadIdx.x; i < marks; i += 2 * gridDim.x * kFftThreads)
    redo[i] = 0;
  BlockFft()(z);
#pragma unroll
  for (int j = 0; j < 16; ++j) spectra[block * kPoints + threadIdx.x + kFftThreads * j] = {z[j]};
}

// Block (b, 1) gives two hops of outputs, and block (b, 0) marks those that cannot be trusted.
// kOneSection spares the registers of a running sum.
template <int kRedoTile, bool kOneSection, class C>
__global__ void __launch_bounds__(kFftThreads, kOneSection ? 3 : 2)
    correlate_fft(C c, const Point* spectra, u32* redo) {
  using Index = typename C::Index;
  Sections sections(c.taps);
  Index pairs = ceil_div<Index>(c.outputs, 2 * sections.hop), position = blockIdx.x / pairs;
  Index first = blockIdx.x % pairs * 2 * sections.hop + threadIdx.x;
  bool is_signed = blockIdx.y;
  auto row = c[position];
  BlockFft fft;

  // The inverse transform of X conj(H) is the conjugate of the forward transform of conj(X) H.
  Complex<float> sums[16] = {};
  for (int s = 0; s < (kOneSection ? 1 : sections.count); ++s) {
    Complex<float> z[16];
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      Index i = first + s * sections.taps + kFftThreads * j;
      z[j] = {row.sample(i), row.sample(i + sections.hop)};
    }
#pragma unroll
    for (auto& point : z)
      point = is_signed ? point : Complex<float>{magnitude(point.real), magnitude(point.imag)};
    fft(z);
    const Point* spectrum = spectra + (is_signed * sections.count + s) * kPoints + threadIdx.x;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      Complex<float> weight = Point(spectrum[kFftThreads * j]);
      auto product = times(Complex<float>{z[j].real, -z[j].imag}, weight);
      sums[j] = kOneSection ? product : sums[j] + product;
    }
  }
  fft(sums);

  auto for_each_output = [&](auto visit) {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      Index i = first + kFftThreads * j;
      if (threadIdx.x + kFftThreads * j >= sections.hop) break;
      if (i < c.outputs) visit(i, sums[j].real);
      if (i + sections.hop < c.outputs) visit(i + sections.hop, -sums[j].imag);
    }
  };
  if (is_signed)
    return for_each_output([&](Index i, float sum) { row.set(i, sum * (1.0f / kPoints)); });

  float loudest = 0, gain = 0;
  for (int s = 0; s < sections.count; ++s) gain += Complex<float>(Point(spectra[s * kPoints])).real;
#pragma unroll
  for (auto size : sums) loudest = max_or_nan(loudest, max_or_nan(size.real, -size.imag));
  loudest = group_reduce<kFftThreads, Combining<Loudest>>(loudest);
  float quietest = quietest_trusted(loudest, gain, c.taps);
  u32* marks = redo + position * ceil_div<Index>(c.outputs, kRedoTile);
  for_each_output([&](Index i, float size) {
    if (!(size >= quietest)) atomicOr(&marks[i / kRedoTile], 1u);
  });
}

}  // namespace ok
