// Several elementwise steps in one vector call. Each step rounds; whether the hardware's do is not
// documented.
#pragma once
#include "elementwise.h"

typedef enum {
  FUSION_FMA,
  FUSION_FMS,
  FUSION_FAM,
  FUSION_FSM,
  FUSION_FAA,
  FUSION_FAS,
  FUSION_FSS,
  FUSION_FSA,
} mluFusionOpCode;

namespace oksim {

// It gathers its steps, and runs them as its statement ends. The assembly `fuse` is one too.
template <class T>
class Chain {
 public:
  OKSIM_INLINE Chain(T* dst, const T* src, unsigned n, const char* name = "fusor",
                     long long period = -1)
      : dst_(dst), src_(src), n_(n), name_(name), period_(period) {}
  Chain(const Chain&) = delete;
  OKSIM_INLINE ~Chain() {
    chain({name_, since<T>()}, vector(dst_), n_, vector(src_), steps_, count_);
  }

#define OKSIM_STEP(name, ...)                                                \
  template <class V = T>                                                     \
  OKSIM_INLINE Chain& name(V operand = V()) {                                \
    if (count_ == kMostSteps) __builtin_trap();                              \
    auto formula = [](double a, double b) -> double { return __VA_ARGS__; }; \
    steps_[count_++] = {formula, vector_or_number<T>(operand, period_)};     \
    return *this;                                                            \
  }
  OKSIM_STEP(add, a + b)
  OKSIM_STEP(sub, a - b)
  OKSIM_STEP(mul, product<T>(a, b))
  OKSIM_STEP(div, a / b)
  OKSIM_STEP(sqrt, ::sqrt(a))
  OKSIM_STEP(eq, a == b)
  OKSIM_STEP(ne, a != b)
  OKSIM_STEP(lt, a < b)
  OKSIM_STEP(le, a <= b)
  OKSIM_STEP(gt, a > b)
  OKSIM_STEP(ge, a >= b)
  OKSIM_STEP(band, int64_t(a) & int64_t(b))

 private:
  static constexpr int kMostSteps = 8;
  T* dst_;
  const T* src_;
  unsigned n_;
  const char* name_;
  long long period_;
  Step steps_[kMostSteps];
  int count_ = 0;
};

}  // namespace oksim

namespace bang::experimental {
template <class T>
using fusor = oksim::Chain<T>;
}

template <class T, class B, class C>
OKSIM_INLINE void __bang_fusion(mluFusionOpCode code, T* dst, const T* src, B b, C c, unsigned n,
                                long long seg_n = -1) {
  oksim::Chain<T> chain(dst, src, n, "__bang_fusion", seg_n);
  // The last two letters of a code name its steps: Multiply, Add or Subtract.
  const char first = "MMASAASS"[code & 7], second = "ASMMASSA"[code & 7];
  first == 'M' ? chain.mul(b) : first == 'A' ? chain.add(b) : chain.sub(b);
  second == 'M' ? chain.mul(c) : second == 'A' ? chain.add(c) : chain.sub(c);
}

// Each row of `src` times a weight of its own. On hardware the matrix unit stretches the weights,
// with the ones in `wram`.
template <class T>
OKSIM_INLINE void __bang_expand_channel_mul(T* dst, const T* weights, const T* wram, const T* src,
                                            unsigned rows, unsigned channels) {
  oksim::map({"__bang_expand_channel_mul", 592}, OKSIM_FORMULA(a * b), {}, oksim::vector(dst),
             rows * channels, oksim::vector(src), oksim::stretched(weights, rows, channels), {});
}
template <class T>
OKSIM_INLINE void __bang_expand_channel_mul_add(T* dst, const T* weights, const T* wram,
                                                const T* src, const T* addend, unsigned rows,
                                                unsigned channels) {
  oksim::map({"__bang_expand_channel_mul_add", 592}, OKSIM_FORMULA(a * b + c), {},
             oksim::vector(dst), rows * channels, oksim::vector(src),
             oksim::stretched(weights, rows, channels), oksim::vector(addend));
}
