// One vector call: its operands as numbers, its checks and its cost.
#pragma once
#include "copies.h"
#include "narrow.h"

namespace oksim {

struct Number {
  double value;
  bool unwritten;  // it is, or was computed from, memory that nothing has written
};

// Calls visit(T()) with the C++ type.
template <class Visit>
auto with_type(Type type, Visit visit) {
  switch (type) {
    case Type::kHalf:
      return visit(Narrow<5>());
    case Type::kBfloat16:
      return visit(Narrow<8>());
    case Type::kI8:
      return visit(int8_t());
    case Type::kU8:
      return visit(uint8_t());
    case Type::kI16:
      return visit(int16_t());
    case Type::kU16:
      return visit(uint16_t());
    case Type::kI32:
      return visit(int32_t());
    case Type::kU32:
      return visit(uint32_t());
    default:
      return visit(float());
  }
}

inline size_t size_of(Type type) {
  return with_type(type, [](auto zero) { return sizeof zero; });
}

inline Operand advanced(Operand operand, size_t elements) {
  operand.at = static_cast<const char*>(operand.at) + elements * size_of(operand.type);
  return operand;
}

class VectorCall {
 public:
  const uintptr_t site;
  const char* const name;

  VectorCall(Intrinsic intrinsic, uintptr_t site) : site(site), name(intrinsic.name) {
    require_kernel(name, site);
    if (launch.call.arch < intrinsic.since)
      fail({"unsupported", kError, site},
           format("calls %s, which for these types mtp_%d lacks", name, launch.call.arch),
           "it came with mtp_592. On mtp_372 sum with __bang_sumpool or __bang_reduce_sum, divide "
           "with __bang_recip and __bang_mul, and compute in float");
  }

  // The memory core has no vector unit.
  bool runs(u64 count) const {
    return !running->is_memory_core() && is_positive(count, name, site);
  }

  void require(bool holds, const char* rule, const char* kind = "bad-argument") const {
    oksim::require(holds, kind, name, rule, site);
  }

  void require_apart(Operand a, size_t a_count, Operand b, size_t b_count) const {
    require(advanced(a, a_count).at <= b.at || advanced(b, b_count).at <= a.at,
            "the result must not overlap the input");
  }

  // Room for numbers, which lasts until the next vector call.
  Number* room(size_t count) {
    static std::vector<Number> buffers[6];
    std::vector<Number>& buffer = buffers[buffers_used_++];
    if (buffer.size() < count) buffer.resize(count);
    return buffer.data();
  }

  Span checked(Operand operand, size_t count, bool writes, Space space = kNram,
               Manner manner = {kCompute}) const {
    Span span{uintptr_t(operand.at), count * size_of(operand.type)};
    locate(span, space, writes ? "writes" : "reads", site);
    touch(span, writes, manner, site);
    return span;
  }

  Number* read(Operand operand, size_t count, Space space = kNram) {
    return numbers_in(checked(operand, count, false, space), operand.type);
  }

  Number* numbers_in(const Span& span, Type type) {
    const size_t size = size_of(type), count = span.size / size;
    const bool doubtful = checking && !is_written(span);
    Number* numbers = room(count);
    with_type(type, [&](auto element) {
      for (size_t i = 0; i < count; ++i) {
        memcpy(&element, (const char*)span.start + i * sizeof element, sizeof element);
        numbers[i] = {double(element), doubtful};
      }
    });
    if (!doubtful) return numbers;
    source_ = span.region;
    auto clear = [&](uintptr_t begin, uintptr_t end) {
      for (size_t i = (begin - span.start + size - 1) / size; i < (end - span.start) / size; ++i)
        numbers[i].unwritten = false;
    };
    span.region->written.for_each(span.start, span.high(), clear);
    // Bytes that are on their way have been told of as a missing sync.
    for (Pipe pipe : {kIo, kMove})
      running->pipes[pipe].writes.for_each(span.start, span.high(), clear);
    return numbers;
  }

  void write(Operand operand, const Number* numbers, size_t count) const {
    store(checked(operand, count, true), operand.type, numbers);
  }

  void store(const Span& span, Type type, const Number* numbers) const {
    const size_t size = size_of(type), count = span.size / size;
    with_type(type, [&](auto element) {
      using T = decltype(element);
      for (size_t i = 0; i < count; ++i) {
        element = std::is_integral_v<T> ? T((long long)numbers[i].value) : T(numbers[i].value);
        memcpy((char*)span.start + i * sizeof element, &element, sizeof element);
      }
    });
    if (!span.region) return;
    span.add_to(span.region->written);
    for (size_t i = 0; source_ && i < count; ++i) {
      size_t first = i;
      while (i < count && numbers[i].unwritten) ++i;
      if (i == first) continue;
      span.region->written.remove(span.start + first * size, span.start + i * size);
      span.region->first_bad_read = source_->first_bad_read ? source_->first_bad_read : site;
    }
  }

  // For a result that leaves the vectors.
  double used(Number number) const {
    if (number.unwritten) tell_of_unwritten(*source_, "uses", site);
    return number.value;
  }

  void charge(size_t elements, double ns) const {
    issue(kCompute, assumed::kVectorCallNs + ns, site);
    LineCounts& line = counts.line(site);
    line.vector_calls += 1, line.vector_elements += elements;
  }
  void charge(size_t elements, Type type) const {
    charge(elements, vector_ns(elements * size_of(type)));
  }

 private:
  int buffers_used_ = 0;
  Region* source_ = nullptr;  // of unwritten numbers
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
  struct Cycle {
    const Number* numbers;
    size_t period, at = 0;
    Number next() {
      if (at == period) at = 0;
      return numbers[at++];
    }
  };
  auto cycle = [&](const Operand& x) -> Cycle {
    if (x.is_number) return {&(*call.room(1) = {x.number, false}), 1};
    size_t period = x.period < 0 ? n : x.period;
    call.require(period && n % period == 0, "the segment's length must divide the count");
    return {call.read(x, period), period};
  };
  Cycle first = cycle(a), second = cycle(b), third = cycle(c);
  Number* results = const_cast<Number*>(first.numbers);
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

}  // namespace oksim
