// Pools and the matrix unit: a window slides over one image in HWC order.
#pragma once
#include "vectors.h"

namespace oksim {

struct Sliding : Window {
  size_t rows, columns;  // of the result

  Sliding(const VectorCall& call, const Window& window) : Window(window) {
    if (!stride_w || !stride_h || !dilation_h || !dilation_w || !out_dilation_h || !out_dilation_w)
      fail({"bad-argument", kError, call.site},
           format("calls %s with a stride or a dilation of 0", call.name),
           "there are no padding arguments. The form is (dst, src, C, H, W, kh, kw, stride_w, "
           "stride_h[, in_dh, in_dw, out_dh, out_dw]) on one HWC image; pad it in NRAM first");
    if (out_dilation_h != 1 || out_dilation_w != 1)
      fail({"unsupported", kError, call.site},
           format("calls %s with an output dilation", call.name),
           "its meaning is not documented, so the simulator takes only 1");
    size_t tall = size_t(kernel_h - 1) * dilation_h + 1,
           wide = size_t(kernel_w - 1) * dilation_w + 1;
    call.require(kernel_h && kernel_w && tall <= height && wide <= width,
                 "the window must fit the image, whose sizes come in the order C, H, W");
    call.require(kernel_h < 65536 && kernel_w < 65536 && taps() <= 65536,
                 "a window has at most 65536 cells");
    rows = (height - tall) / stride_h + 1, columns = (width - wide) / stride_w + 1;
  }

  size_t cells() const { return size_t(channels) * height * width; }
  size_t taps() const { return size_t(kernel_h) * kernel_w; }
  // Where the channels of one tap of one result start.
  size_t at(size_t result, size_t tap) const {
    size_t row = result / columns * stride_h + tap / kernel_w * dilation_h;
    return (row * width + result % columns * stride_w + tap % kernel_w * dilation_w) * channels;
  }
};

void pool(Intrinsic intrinsic, Pooling how, Operand values, Operand indices, Operand image,
          Window window) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(u64(window.channels) * window.height * window.width)) return;
  const Sliding s(call, window);
  const size_t count = s.rows * s.columns * s.channels;
  const Number* x = call.read(image, s.cells());
  Number *y = call.room(count), *winners = call.room(count);
  // On mtp_372 a NaN that starts a window stays; on mtp_592 it is lost.
  const bool drops_nan = launch.call.arch >= 592 && (how == Pooling::kMax || how == Pooling::kMin);
  for (size_t result = 0; result < s.rows * s.columns; ++result)
    for (size_t tap = 0; tap < s.taps(); ++tap) {
      const Number* cell = x + s.at(result, tap);
      for (size_t c = 0, i = result * s.channels; c < s.channels; ++c, ++i) {
        double next = cell[c].value, best = y[i].value;
        if (!tap) {
          y[i] = cell[c], winners[i].value = 0;
        } else if (how == Pooling::kSum || how == Pooling::kAverage) {
          y[i].value += next;
        } else if ((how == Pooling::kMin ? next < best : next > best) ||
                   (how == Pooling::kNanMax && next != next) ||
                   (drops_nan && best != best && next == next)) {
          y[i].value = next, winners[i].value = tap;
        }
        winners[i].unwritten = y[i].unwritten |= cell[c].unwritten;
      }
    }
  for (size_t i = 0; how == Pooling::kAverage && i < count; ++i) y[i].value /= s.taps();
  for (auto [to, numbers] : {std::pair(values, y), std::pair(indices, winners)}) {
    if (to.is_number) continue;
    // The documents forbid any overlap, but the vendor's kernels sum toward the front in place.
    if (how != Pooling::kSum || to.at > image.at) call.require_apart(to, count, image, s.cells());
    call.write(to, numbers, count);
  }
  const size_t lanes = assumed::kPoolLaneBytes, cell = s.channels * size_of(image.type);
  call.charge(count * s.taps(),
              vector_ns(s.rows * s.columns * s.taps() * ((cell + lanes - 1) / lanes * lanes)));
}

// It orders the filters so that a plain copy to WRAM puts each where the matrix unit expects it.
void reshape_filter(Operand to, Operand a, unsigned rows, unsigned long long length) {
  VectorCall call({"__bang_reshape_filter"}, OKSIM_CALLER);
  if (!call.runs(rows * length)) return;
  call.require(rows % 64 == 0 && length * size_of(a.type) % 32 == 0,
               "n is a multiple of 64, and a filter's size one of 32 bytes", "misaligned");
  Number *x = call.read(a, rows * length), *y = call.room(rows * length);
  call.require_apart(to, rows * length, a, rows * length);
  Banks order(16);
  order.stride = rows * length / order.count;
  for (size_t row = 0; row < rows; ++row)
    std::copy_n(x + row * length, length, y + order.offset_of(row, length));
  call.write(to, y, rows * length);
  call.charge(rows * length, a.type);
}

inline Number dot(const Number* x, const Number* y, size_t count) {
  // Four sums, since each addition would otherwise wait for the one before.
  double sums[4] = {};
  bool unwritten = false;
  for (size_t i = 0; i < count; i += 4)
    for (size_t j = 0; j < 4; ++j) {
      sums[j] += x[i + j].value * y[i + j].value;
      unwritten |= x[i + j].unwritten | y[i + j].unwritten;
    }
  return {sums[0] + sums[1] + sums[2] + sums[3], unwritten};
}

inline const Number* read_filters(VectorCall& call, Operand weights, size_t filters,
                                  size_t length) {
  const Banks banks = banks_at(uintptr_t(weights.at));
  Number* numbers = call.room(filters * length);
  for (size_t filter = 0; filter < filters; ++filter) {
    Operand one = weights;
    one.at = (const char*)weights.at + banks.offset_of(filter, length * size_of(weights.type));
    const Span span = call.checked(one, length, false, kWram);
    if (!is_written(span)) short_of_weights = call.site;
    call.numbers_in(span, weights.type, numbers + filter * length);
  }
  return numbers;
}

void convolve(Intrinsic intrinsic, Operand to, Operand image, Operand weights, Window window,
              unsigned filters, int shift) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(u64(window.channels) * window.height * window.width * filters)) return;
  const Sliding s(call, window);
  call.require(s.channels * size_of(image.type) % 64 == 0 && uintptr_t(weights.at) % 32 == 0,
               "the inner dimension is a multiple of 64 bytes, and the weights start on 32",
               "misaligned");
  const size_t length = s.taps() * s.channels, results = s.rows * s.columns;
  const Number* x = call.read(image, s.cells());
  const Number* w = read_filters(call, weights, filters, length);
  call.checked(to, results * filters, true);
  call.require_apart(to, results * filters, image, s.cells());
  Number* y = call.room(results * filters);
  for (size_t result = 0; result < results; ++result)
    for (size_t filter = 0; filter < filters; ++filter) {
      Number sum{0, false};
      for (size_t tap = 0; tap < s.taps(); ++tap) {
        const Number part =
            dot(x + s.at(result, tap), w + filter * length + tap * s.channels, s.channels);
        sum = {sum.value + part.value, sum.unwritten || part.unwritten};
      }
      y[result * filters + filter] = {shift ? ldexp(sum.value, shift) : sum.value, sum.unwritten};
    }
  call.write(to, y, results * filters);
  call.charge(results * filters * length, results * filters * length / assumed::kProductsPerNs);
}

}  // namespace oksim
