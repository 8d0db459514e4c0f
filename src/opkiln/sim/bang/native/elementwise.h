// Vector calls that compute each element alone: formulas, chains of them, and conversions.
#pragma once
#include "vectors.h"

namespace oksim {

// The numbers that an operand gives to one result after another.
class Stream {
 public:
  Stream(VectorCall& call, const Operand& x, size_t n) : stretch_(x.stretch) {
    period_ = x.is_number ? 1 : x.period < 0 ? n : x.period;
    call.require(period_ && n % period_ == 0, "the segment's length must divide the count");
    numbers_ = x.is_number ? &(*call.room(1) = {x.number, false}) : call.read(x, period_);
  }

  Number next() {
    const Number number = numbers_[at_];
    if (++uses_ == stretch_) uses_ = 0, at_ = at_ + 1 == period_ ? 0 : at_ + 1;
    return number;
  }

 private:
  const Number* numbers_;
  size_t stretch_, period_, at_ = 0, uses_ = 0;
};

// For floats that have all been written, and are all allowed. Checking twice does no harm.
inline bool map_quickly(const VectorCall& call, Formula formula, Limits limits, Operand to,
                        unsigned n, Operand a, Operand b) {
  if (!formula.floats || limits.allows || b.period >= 0) return false;
  for (Operand x : {to, a, b})
    if (x.type != Type::kFloat) return false;
  for (Operand x : {a, b})
    if (!x.is_number &&
        (!is_written(call.checked(x, n, false)) || (x.at < to.at && to.at < advanced(x, n).at)))
      return false;
  const Span result = call.checked(to, n, true);
  formula.floats((float*)to.at, (const float*)a.at, (const float*)b.at, b.number, n);
  result.add_to(result.region->written);
  return true;
}

void map(Intrinsic intrinsic, Formula formula, Limits limits, Operand to, unsigned n, Operand a,
         Operand b, Operand c) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(n)) return;
  launch.hidden_nram = std::max<size_t>(launch.hidden_nram, limits.hidden_nram);
  double slowdown = limits.transcendental ? assumed::kTranscendentalSlowdown : 1;
  call.charge(n, slowdown * vector_ns(n * std::max(size_of(to.type), size_of(a.type))));
  if (map_quickly(call, formula, limits, to, n, a, b)) return;
  Number* results = call.read(a, n);
  Stream second(call, b, n), third(call, c, n);
  for (size_t i = 0; i < n; ++i) {
    Number x = results[i], y = second.next(), z = third.next();
    results[i] = {formula.one(x.value, y.value, z.value),
                  x.unwritten || y.unwritten || z.unwritten};
    if (limits.allows && !limits.allows(x.value, y.value) && !results[i].unwritten) {
      limits.allows = nullptr;
      tell(
          {"input-range", kWarning, call.site},
          [&] {
        return format("gives %s a = %g%s at element %zu, and it is specified for %s", call.name,
                      x.value,
                      strchr(limits.allowed, 'b') ? format(", b = %g", y.value).c_str() : "", i,
                      limits.allowed);
      },
          strstr(call.name, "exp")
              ? "the table clamps or overflows there. Subtract the maximum first; for any input, "
                "multiply by log2(e) and use __bang_pow2"
          : strstr(call.name, "active")
              ? "outside its table the result is unspecified; the forms without active_ take any input"
              : "");
    }
  }
  call.write(to, results, n);
}

void chain(Intrinsic intrinsic, Operand to, unsigned n, Operand first, const Step* steps,
           int count) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(n)) return;
  Number* results = call.read(first, n);
  for (const Step* step = steps; step < steps + count; ++step) {
    Stream operand(call, step->operand, n);
    with_type(to.type, [&](auto element) {
      for (Number* x = results; x < results + n; ++x) {
        const Number y = operand.next();
        element = narrowed<decltype(element)>(step->formula(x->value, y.value));
        *x = {double(element), x->unwritten || y.unwritten};
      }
    });
  }
  call.write(to, results, n);
  call.charge(n, to.type);
}

void compare_into_bits(Intrinsic intrinsic, Formula formula, void* to, Operand a, Operand b,
                       unsigned n) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(n)) return;
  call.require(n % 8 == 0, "the count is a multiple of 8", "misaligned");
  const Number *x = call.read(a, n), *y = call.read(b, n);
  // Counts are padded to fill the last byte, so a byte is unwritten only if all of its bits are.
  Number* bytes = call.room(n / 8);
  std::fill_n(bytes, n / 8, Number{0, true});
  for (size_t i = 0; i < n; ++i) {
    bytes[i / 8].value += int(formula.one(x[i].value, y[i].value, 0)) << i % 8;
    bytes[i / 8].unwritten &= x[i].unwritten || y[i].unwritten;
  }
  call.write({to, Type::kU8}, bytes, n / 8);
  call.charge(n, a.type);
}

// The nearest numbers of type T below and above x, which may be x itself. Integers saturate.
template <class T>
std::pair<double, double> neighbours(double x) {
  if constexpr (std::is_integral_v<T>) {
    x = fmin(fmax(x, std::numeric_limits<T>::min()), std::numeric_limits<T>::max());
    return {floor(x), ceil(x)};
  } else if constexpr (std::is_same_v<T, float>) {
    const float near = x;
    return {near > x ? nextafterf(near, -INFINITY) : near,
            near < x ? nextafterf(near, INFINITY) : near};
  } else {
    return {T(x, Rounding::kDown), T(x, Rounding::kUp)};
  }
}

template <class T>
double rounded(double x, Round how) {
  if (how == Round::rn && !std::is_integral_v<T>) return T(x);
  const auto [low, high] = neighbours<T>(x);
  const double inward = x < 0 ? high : low, outward = x < 0 ? low : high;
  if (how == Round::tz || how == Round::oz) return how == Round::tz ? inward : outward;
  if (how == Round::up || how == Round::dn) return how == Round::up ? high : low;
  if (x - low != high - x)
    return !std::is_integral_v<T> ? double(T(x)) : x - low < high - x ? low : high;
  return how == Round::rd ? outward : how == Round::rm || fmod(low, 2) ? high : low;
}

double rounded(double value, Type to, Round how) {
  return with_type(to, [&](auto zero) { return rounded<decltype(zero)>(value, how); });
}

void convert(Intrinsic intrinsic, Operand to, Operand a, unsigned n, int shift, Round how) {
  VectorCall call(intrinsic, OKSIM_CALLER);
  if (!call.runs(n)) return;
  call.require(abs(shift) <= 127, "the position is from -127 to 127");
  Number* x = call.read(a, n);
  const double scale = ldexp(1, shift);
  with_type(to.type, [&](auto zero) {
    for (size_t i = 0; i < n; ++i) x[i].value = rounded<decltype(zero)>(x[i].value * scale, how);
  });
  call.write(to, x, n);
  call.charge(n, size_of(to.type) > size_of(a.type) ? to.type : a.type);
}

}  // namespace oksim
