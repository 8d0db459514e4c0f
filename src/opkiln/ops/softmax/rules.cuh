// Softmax and its gradient have one shape: summarise the row, then map each element with the
// summary in hand. Summaries of parts merge into that of the whole, so a row can be cut up freely.
// The kernels from online.cu on differ only in how they cut it, and each serves both rules.
#pragma once
#include "collective.cuh"
#include "elementary.h"

namespace ok {

template <class W>
struct SoftmaxRule {
  // sum = the sum of e^(x - max). To move it to a larger maximum, scale it by e^(old - new).
  struct Summary {
    W max, sum;
  };

  // A finite start keeps -inf - (-inf) from making NaN of a part that is all masked. A whole row
  // of -inf ends with sum = 0 and so gives NaN, as in PyTorch; a NaN input spoils the sum.
  static OK_INLINE Summary empty() { return {-kLargest<W>, 0}; }
  static OK_INLINE W padding() { return -infinity<W>(); }

  // each(f) calls f on every element of a part.
  template <class Each>
  static OK_INLINE Summary summarize(Each each) {
    Summary s = empty();
    each([&](W x) { s.max = quick_max(s.max, x); });
    each([&](W x) { s.sum += quick_exp(x - s.max); });
    return s;
  }

  // each(f) calls f on the summary of every part.
  template <class Each>
  static OK_INLINE Summary merge(Each each) {
    Summary s = empty();
    each([&](Summary part) { s.max = quick_max(s.max, part.max); });
    each([&](Summary part) { s.sum += part.sum * quick_exp(part.max - s.max); });
    return s;
  }

  template <int kLanes>
  static OK_INLINE Summary across(Summary own) {
    if (kLanes == 1) return own;
    W max = warp_reduce<kLanes>(own.max, [](W a, W b) { return quick_max(a, b); });
    return {max, Combining<Plus>::across<kLanes>(own.sum * quick_exp(own.max - max))};
  }

  struct Map {
    W max, scale;
    OK_INLINE W operator()(W x) const { return quick_exp(x - max) * scale; }
  };
  static OK_INLINE Map map(Summary s) { return {s.max, reciprocal(s.sum)}; }
};

// dx = y (dy - sum(dy y)).
template <class W>
struct SoftmaxGradRule {
  using Summary = W;

  static OK_INLINE Summary empty() { return 0; }
  static OK_INLINE W padding() { return 0; }

  template <class Each>
  static OK_INLINE Summary summarize(Each each) {
    W dot = 0;
    each([&](W dy, W y) { dot += dy * y; });
    return dot;
  }

  template <class Each>
  static OK_INLINE Summary merge(Each each) {
    W dot = 0;
    each([&](W part) { dot += part; });
    return dot;
  }

  template <int kLanes>
  static OK_INLINE Summary across(W own) {
    return Combining<Plus>::across<kLanes>(own);
  }

  struct Map {
    W dot;
    OK_INLINE W operator()(W dy, W y) const { return y * (dy - dot); }
  };
  static OK_INLINE Map map(W dot) { return {dot}; }
};

template <class Rows, class W = Wide<typename Rows::Stored>>
using RuleFor = If<Rows::kInputs == 1, SoftmaxRule<W>, SoftmaxGradRule<W>>;

template <class Rule, class Summary>
OK_INLINE Summary merge_two(Summary a, Summary b) {
  return Rule::merge([&](auto f) { f(a), f(b); });
}

}  // namespace ok
