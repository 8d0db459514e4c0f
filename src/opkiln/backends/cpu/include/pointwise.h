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

constexpr i64 kRun = 512;   // elements gathered at a time
constexpr int kChunk = 64;  // elements computed at a time
constexpr int kShortRowBytes = 1024;

// Presents part of an operand's row as a dense run: its own memory if it is dense, else a copy.
template <class Operand>
struct Stage {
  using T = typename Operand::Stored;
  using Element = typename Operand::Element;
  static constexpr int C = Operand::kChannels;
  static constexpr bool kNarrow = !kSame<T, Wide<T>>;

  const Operand& operand;
  T* run;
  alignas(64) T buffer[kRun * C];
  alignas(64) Element wide[kChunk];

  explicit Stage(const Operand& operand) : operand(operand) {}

  OK_INLINE bool dense() const {
    return operand.step == C && (C == 1 || operand.channel_step == 1);
  }
  OK_INLINE T* at(i64 offset) const { return operand.data + operand.start + offset; }

  OK_INLINE void open(i64 offset, i64 n) {
    run = dense() ? at(offset) : buffer;
    if (dense() || Operand::kIsOutput) return;
    for (int c = 0; c < C; ++c)
      copy_run(buffer + c, C, at(offset) + c * operand.channel_step, operand.step, n);
  }

  OK_INLINE void close(i64 offset, i64 n) {
    if (dense() || !Operand::kIsOutput) return;
    for (int c = 0; c < C; ++c)
      copy_run(at(offset) + c * operand.channel_step, operand.step, buffer + c, C, n);
  }

  // The run's elements from i on, as the functor takes them.
  OK_INLINE Element* chunk(i64 i, i64 n) {
    if constexpr (!kLoadsWholeLines) {
      for (int line = 0; line < i64(n * C * sizeof(T)); line += 64)
        prefetch<1024, Operand::kIsOutput>(reinterpret_cast<char*>(run + i * C) + line);
    }
    if (!kNarrow) return reinterpret_cast<Element*>(run) + i;
    if (!Operand::kIsOutput) widen_run(reinterpret_cast<Wide<T>*>(wide), run + i * C, n * C);
    return wide;
  }

  OK_INLINE void commit(i64 i, i64 n) {
    if (kNarrow && Operand::kIsOutput)
      narrow_run(run + i * C, reinterpret_cast<Wide<T>*>(wide), n * C);
  }
};

// The loop that the compiler vectorizes. A functor with a loop of its own can overload it.
template <class F, class... Elements>
OK_INLINE void apply_run(F f, i64 n, Elements*... runs) {
  OK_SIMD for (i64 i = 0; i < n; ++i) f(runs[i]...);
}

template <class F, class Offsets, class... Stages>
OK_INLINE void apply_staged(F f, const Offsets& offsets, i64 column, i64 n, Stages&... stages) {
  int opened = 0, closed = 0;
  (stages.open(offsets[opened++] + column * stages.operand.step, n), ...);
  i64 i = 0;
  for (; i + kChunk <= n; i += kChunk) {
    apply_run(f, kChunk, stages.chunk(i, kChunk)...);
    (stages.commit(i, kChunk), ...);
  }
  if (i < n) {
    apply_run(f, n - i, stages.chunk(i, n - i)...);
    (stages.commit(i, n - i), ...);
  }
  (stages.close(offsets[closed++] + column * stages.operand.step, n), ...);
}

// A plain copy needs no stage.
template <class Offsets, class To, class From>
OK_INLINE void apply_staged(Identity, const Offsets& offsets, i64 column, i64 n, To& to,
                            From& from) {
  i64 to_step = to.operand.step, from_step = from.operand.step;
  auto *y = to.at(offsets[0] + column * to_step), *x = from.at(offsets[1] + column * from_step);
  i64 nbytes = n * sizeof(*x);
  if (to_step != 1 || from_step != 1 || nbytes < kSimdBytes || nbytes > kShortRowBytes)
    return copy_run(y, to_step, x, from_step, n);
  // A call would cost as much as copying a short row. The last register may overlap the others.
  auto move = [&](i64 at) {
    auto bytes = load_simd<Simd<u8>>(reinterpret_cast<const char*>(x) + at);
    store_simd(reinterpret_cast<char*>(y) + at, bytes);
  };
  for (i64 at = 0; at < nbytes - kSimdBytes; at += kSimdBytes) move(at);
  move(nbytes - kSimdBytes);
}

// Calls visit(offsets, column, n) on the part of each row that lies in [begin, end).
template <class Space, class Visit>
OK_INLINE void for_rows(const Space rows, i64 length, i64 begin, i64 end, Visit visit) {
  for (i64 row = begin / length, column = begin % length; begin < end;) {
    auto offsets = rows.offsets(row);
    // Up to this row, the next one is a single stride away.
    for (i64 turn = (rows.sizes[0].divide(row) + 1) * rows.sizes[0].value;
         row < turn && begin < end; ++row) {
      i64 n = smaller(length - column, end - begin);
      visit(offsets, column, n);
      begin += n;
      column = 0;
      for (int t = 0; t < int(sizeof(offsets) / sizeof(i64)); ++t) offsets[t] += rows.strides[0][t];
    }
  }
}

template <class F, class Space, class... Stages>
OK_INLINE void apply_rows(F f, const Space& rows, i64 length, i64 begin, i64 end,
                          Stages&&... stages) {
  i64 longest = kSame<F, Identity> || (stages.dense() && ...) ? length : kRun;
  for_rows(rows, length, begin, end, [&](const auto& offsets, i64 column, i64 n) {
    for (i64 i = 0; i < n; i += longest)
      apply_staged(f, offsets, column + i, smaller(longest, n - i), stages...);
  });
}

// Threads share out the elements, and each turns its rows into dense runs for SIMD.
template <bool kShortRows, class F, class Space, class... Operands>
void pointwise_simd(F f, Space rows, i64 length, Operands... operands) {
  i64 count = rows.count * length;
  parallel_for(ceil_div(count, kRun), kRun, [&](i64 first_run, i64 last_run) {
    i64 begin = first_run * kRun, end = smaller(last_run * kRun, count);
    if constexpr (kShortRows) {  // too short to pay for setting up a run
      for_rows(rows, length, begin, end, [=](const auto& offsets, i64 column, i64 n) {
#pragma GCC unroll 1
        for (i64 i = column; i < column + n; ++i) {
          int t = 0;
          i64 at[] = {offsets[t++] + i * operands.step...};
          apply_at(f, at, Slot<Operands>{operands}...);
        }
      });
    } else {
      apply_rows(f, rows, length, begin, end, Stage<Operands>(operands)...);
    }
  });
}

}  // namespace ok
