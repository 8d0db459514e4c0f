// A thread's share of a row, held in its registers between the summary and the map.
#pragma once
#include "rows.h"
#include "rules.cuh"
#include "vector.cuh"

namespace ok {

// One vector from each input. 16-bit values stay packed, and are widened anew for each pass.
template <class Rows, int kWidth>
struct Held {
  using Run = Vector<typename Rows::Stored, kWidth>;
  using Index = typename Rows::Index;
  Run inputs[Rows::kInputs];

  // Tensor t is read at address(t). What lies outside the row becomes the rule's padding.
  template <class Address>
  OK_INLINE void load(bool inside, Address address) {
#pragma unroll
    for (int t = 0; t < Rows::kInputs; ++t) {
      inputs[t] = Run::all(RuleFor<Rows>::padding());
      if (inside) inputs[t] = Run::load(address(1 + t));
    }
  }

  // f of element i of each input.
  template <class F>
  OK_INLINE auto apply(F&& f, int i) const {
    if constexpr (Rows::kInputs == 1) {
      return f(inputs[0].unpack()[i]);
    } else {
      return f(inputs[0].unpack()[i], inputs[1].unpack()[i]);
    }
  }

  OK_INLINE void keep_packed() {
#pragma unroll
    for (Run& run : inputs) run.keep_packed();
  }

  // map(i) is the function for element i.
  template <class Map>
  OK_INLINE void store(typename Rows::Stored* to, Map map) const {
    typename Run::Values results;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) results[i] = apply(map(i), i);
    Run::pack(results).store(to);
  }
};

// kCount vectors of one row, kStride vectors apart so that neighbouring threads coalesce.
//
// A kRagged row need not start or end on a vector's boundary. Its few elements before the first
// boundary and after the last go one each to the row's first 2 kWidth threads.
template <class Rows, int kStride, int kWidth, int kCount, bool kRagged>
struct Share {
  using Rule = RuleFor<Rows>;
  using Index = typename Rows::Index;

  typename Rows::Row row;
  Index head, vectors, first, edge_at;
  Held<Rows, kWidth> held[kCount];
  Held<Rows, 1> edge;

  OK_INLINE Share(const Rows& rows, Index position, Index first_vector) : first(first_vector) {
    bool exists = position < rows.space.count;
    row = rows[exists ? position : 0];
    Index length = exists ? rows.length : 0;
    head =
        kRagged ? smaller<Index>(length, -(u64(row.data[0]) / sizeof(*row.data[0])) % kWidth) : 0;
    vectors = (length - head) / kWidth;
#pragma unroll
    for (int k = 0; k < kCount; ++k) held[k].load(inside(k), [&](int t) { return address(t, k); });
    if constexpr (kRagged) {
      edge_at = first < head ? first : first < 2 * kWidth ? first + vectors * kWidth : length;
      if (edge_at >= length) edge_at = -1;
      edge.load(edge_at >= 0, [&](int t) { return row.data[t] + edge_at; });
    }
  }

  OK_INLINE bool inside(int k) const { return first + k * kStride < vectors; }

  OK_INLINE auto address(int tensor, int k) const {
    if (kWidth == 1) return row.at(tensor, first + k * kStride);
    return row.data[tensor] + (head + first * kWidth) + k * kStride * kWidth;
  }

  OK_INLINE auto summarize() {
    return Rule::summarize([&](auto f) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) held[k].apply(f, i);
        held[k].keep_packed();
      }
      if constexpr (kRagged) edge.apply(f, 0);
    });
  }

  OK_INLINE void finish(typename Rule::Summary summary) const {
    auto same_for_all = [map = Rule::map(summary)](int) { return map; };
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (inside(k)) held[k].store(address(0, k), same_for_all);
    }
    if (kRagged && edge_at >= 0) edge.store(row.data[0] + edge_at, same_for_all);
  }
};

}  // namespace ok
