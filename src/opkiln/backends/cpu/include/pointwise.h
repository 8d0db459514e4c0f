// The pointwise loops of the CPU: one functor, any strides.
#pragma once
#include "operand.h"
#include "parallel.h"
#include "simd.h"

namespace ok {

// The textbook loop: one thread, one element at a time.
template <class F, class Space, class... Operands>
void pointwise_naive(F f, Space space, Operands... operands) {
  for (i64 i = 0; i < space.count; ++i) apply_at(f, space.offsets(i), Slot<Operands>{operands}...);
}

constexpr i64 kRun = 512;  // elements staged at a time

// Presents part of an operand's row as a dense array of elements.
template <class Operand>
struct Stage {
  using T = typename Operand::Stored;
  using Element = typename Operand::Element;
  static constexpr int C = Operand::kChannels;

  const Operand& operand;
  Element* run;
  alignas(64) Element buffer[kRun];

  explicit Stage(const Operand& operand) : operand(operand) {}

  OK_INLINE bool packed() const { return operand.step == C && (C == 1 || operand.channel_step == 1); }
  OK_INLINE bool direct() const { return kSame<T, Wide<T>> && packed(); }

  OK_INLINE void open(i64 offset, i64 n) {
    T* first = operand.data + operand.start + offset;
    run = direct() ? reinterpret_cast<Element*>(first) : buffer;
    if (direct() || Operand::kIsOutput) return;
    if (C == 1 || packed()) {
      gather(reinterpret_cast<Wide<T>*>(buffer), first, C == 1 ? operand.step : 1, n * C);
    } else {
      for (i64 i = 0; i < n; ++i) operand.read(buffer[i], offset + i * operand.step);
    }
  }

  OK_INLINE void close(i64 offset, i64 n) {
    T* first = operand.data + operand.start + offset;
    if (direct() || !Operand::kIsOutput) return;
    if (C == 1 || packed()) {
      scatter(first, C == 1 ? operand.step : 1, reinterpret_cast<Wide<T>*>(buffer), n * C);
    } else {
      for (i64 i = 0; i < n; ++i) operand.write(buffer[i], offset + i * operand.step);
    }
  }
};

// The loop that the compiler vectorises. A functor with a loop of its own can overload it.
template <class F, class... Elements>
OK_INLINE void apply_run(F f, i64 n, Elements*... runs) {
  OK_SIMD for (i64 i = 0; i < n; ++i) f(runs[i]...);
}

template <class F, class Space, class... Stages>
OK_INLINE void apply_range(F f, const Space& rows, i64 length, i64 begin, i64 end, Stages&&... stages) {
  i64 longest = (stages.direct() && ...) ? length : kRun;
  for (i64 row = begin / length, column = begin % length; begin < end; ++row, column = 0) {
    auto offsets = rows.offsets(row);
    while (column < length && begin < end) {
      i64 n = smaller(longest, smaller(length - column, end - begin));
      int opened = 0, closed = 0;
      (stages.open(offsets[opened++] + column * stages.operand.step, n), ...);
      apply_run(f, n, stages.run...);
      (stages.close(offsets[closed++] + column * stages.operand.step, n), ...);
      column += n;
      begin += n;
    }
  }
}

// Threads share out the elements, and each turns its rows into dense runs for SIMD.
template <class F, class Space, class... Operands>
void pointwise_simd(F f, Space rows, i64 length, Operands... operands) {
  i64 count = rows.count * length;
  parallel_for(ceil_div(count, kRun), kRun, [&](i64 begin, i64 end) {
    apply_range(f, rows, length, begin * kRun, smaller(end * kRun, count), Stage<Operands>(operands)...);
  });
}

}  // namespace ok
