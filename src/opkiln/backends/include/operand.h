// A tensor as a pointwise loop sees it. pointwise.py builds these.
//
// A pointwise functor takes one element of each operand, outputs first and by reference. Its
// elements are wide (16-bit floats arrive as float), and with several channels they are Arrays.
#pragma once
#include "indexing.h"

namespace ok {

// How neighbours along the inner dimension lie in memory, where a loop is compiled for that.
enum class Access { kForward, kBackward, kRepeated, kScattered };

template <bool kOutput, class T, int C = 1, Access kHow = Access::kScattered>
struct Operand {
  using Stored = T;
  using Element = If<C == 1, Wide<T>, Array<Wide<T>, C>>;
  static constexpr bool kIsOutput = kOutput;
  static constexpr int kChannels = C;
  static constexpr Access kAccess = kHow;

  T* data;
  i64 start, step, channel_step;

  OK_INLINE void read(Element& element, i64 offset) const {
    Array<Wide<T>, C> channels;
#pragma unroll
    for (int c = 0; c < C; ++c) channels[c] = widen(data[start + offset + c * channel_step]);
    element = bit_cast<Element>(channels);
  }

  OK_INLINE void write(const Element& element, i64 offset) const {
    auto channels = bit_cast<Array<Wide<T>, C>>(element);
#pragma unroll
    for (int c = 0; c < C; ++c) data[start + offset + c * channel_step] = narrow<T>(channels[c]);
  }
};

// An operand together with an element of it, so that one parameter pack carries both.
template <class Operand>
struct Slot {
  Operand operand;
  typename Operand::Element element;

  OK_INLINE void read(i64 offset) {
    if constexpr (!Operand::kIsOutput) operand.read(element, offset);
  }
  OK_INLINE void write(i64 offset) const {
    if constexpr (Operand::kIsOutput) operand.write(element, offset);
  }
};

// The functor of pure data movement, where the operands' strides do all the work.
struct Identity {
  template <class T> OK_INLINE void operator()(T& y, T x) const { y = x; }
};

// The whole of a pointwise operator at one position: read, apply, write.
template <class F, class Offsets, class... Slots>
OK_INLINE void apply_at(const F& f, const Offsets& offsets, Slots... slots) {
  int read = 0, written = 0;
  (slots.read(offsets[read++]), ...);
  f(slots.element...);
  (slots.write(offsets[written++]), ...);
}

}  // namespace ok
