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
    case Type::kI64:
      return visit(int64_t());
    case Type::kU64:
      return visit(uint64_t());
    default:
      return visit(float());
  }
}

inline size_t size_of(Type type) {
  return with_type(type, [](auto zero) { return sizeof zero; });
}

// An integer that does not fit wraps.
template <class T>
T narrowed(double value) {
  return std::is_integral_v<T> ? T((long long)value) : T(value);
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
    require_arch(intrinsic, site);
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
    static std::deque<std::vector<Number>> buffers;
    if (buffers_used_ == buffers.size()) buffers.emplace_back();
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

  // A bit for each of `count` elements, the lowest first.
  Number* read_bits(const void* mask, size_t count, Manner manner = {kCompute}) {
    const Operand bytes{mask, Type::kU8};
    const Number* packed =
        numbers_in(checked(bytes, (count + 7) / 8, false, kNram, manner), Type::kU8);
    Number* bits = room(count);
    for (size_t i = 0; i < count; ++i)
      bits[i] = {double(int(packed[i / 8].value) >> i % 8 & 1), packed[i / 8].unwritten};
    return bits;
  }

  Number* numbers_in(const Span& span, Type type, Number* numbers = nullptr) {
    const size_t size = size_of(type), count = span.size / size;
    const bool doubtful = checking && !is_written(span);
    if (!numbers) numbers = room(count);
    with_type(type, [&](auto element) {
      for (size_t i = 0; i < count; ++i) {
        memcpy(&element, (const char*)span.start + i * sizeof element, sizeof element);
        numbers[i] = {double(element), doubtful};
      }
    });
    if (!doubtful) return require_exact(numbers, count, type), numbers;
    source_ = span.region;
    auto clear = [&](uintptr_t begin, uintptr_t end) {
      for (size_t i = (begin - span.start + size - 1) / size; i < (end - span.start) / size; ++i)
        numbers[i].unwritten = false;
    };
    span.region->written.for_each(span.start, span.high(), clear);
    // Bytes that are on their way have been told of as a missing sync.
    for (Pipe pipe : {kIo, kMove})
      running->pipes[pipe].writes.for_each(span.start, span.high(), clear);
    return require_exact(numbers, count, type), numbers;
  }

  void write(Operand operand, const Number* numbers, size_t count) const {
    store(checked(operand, count, true), operand.type, numbers);
  }

  void store(const Span& span, Type type, const Number* numbers) const {
    const size_t size = size_of(type), count = span.size / size;
    require_exact(numbers, count, type);
    with_type(type, [&](auto element) {
      using T = decltype(element);
      for (size_t i = 0; i < count; ++i) {
        element = narrowed<T>(numbers[i].value);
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
  // Numbers are held as doubles, which have too few digits for the largest 64-bit integers.
  void require_exact(const Number* numbers, size_t count, Type type) const {
    for (size_t i = 0; type >= Type::kI64 && i < count; ++i)
      if (!numbers[i].unwritten &&
          (fabs(numbers[i].value) >= 0x1p53 || (type == Type::kU64 && numbers[i].value < 0)))
        fail({"unsupported", kError, site},
             format("calls %s with an integer of over 53 bits", name),
             "the simulator computes on 64-bit integers only below 2^53");
  }

  size_t buffers_used_ = 0;
  Region* source_ = nullptr;  // of unwritten numbers
};

}  // namespace oksim
