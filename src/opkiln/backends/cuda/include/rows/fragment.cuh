// A thread's fragment of a row, which stays in its registers between the summary and the map.
#pragma once
#include "rows/rule.cuh"
#include "vector.cuh"

namespace ok {

// kWidth neighbouring elements of one input. 16-bit values stay packed until they are used.
template <class Tensor, int kWidth>
struct InputVector {
  using T = typename Tensor::Stored;
  Vector<T, kWidth> vector;

  // locate(tensor, i) is the address of element i.
  template <class Locate>
  OK_INLINE void load(Locate locate) {
    if constexpr (Tensor::kAccess == RowAccess::kUnalignedParameter) {
      Array<T, kWidth> elements;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) elements[i] = *locate(Tensor{}, i);
      vector = bit_cast<Vector<T, kWidth>>(elements);
    } else {
      vector = Vector<T, kWidth>::load(locate(Tensor{}, 0));
    }
  }
};

// One vector of each input, at the same columns.
template <int kWidth, class Outputs, class Inputs> struct InputVectors;

template <int kWidth, class... Out, class... In>
struct InputVectors<kWidth, TensorList<Out...>, TensorList<In...>> : InputVector<In, kWidth>... {
  template <class Locate>
  OK_INLINE void load(Locate locate, bool with_parameters = true) {
    auto load_one = [&](auto tensor) {
      using Tensor = decltype(tensor);
      if (with_parameters || Tensor::kAccess == RowAccess::kStreamed)
        static_cast<InputVector<Tensor, kWidth>&>(*this).load(locate);
    };
    (load_one(In{}), ...);
  }

  // Calls f with element i of each input.
  template <class F>
  OK_INLINE void visit(F&& f, int i) const {
    f(InputVector<In, kWidth>::vector.unpack()[i]...);
  }

  OK_INLINE void keep_packed() { (InputVector<In, kWidth>::vector.keep_packed(), ...); }

  // Stores a vector of each output. map(i, outputs&..., inputs...) computes their element i.
  template <class Locate, class Map>
  OK_INLINE void store(Locate locate, Map map) const {
    auto compute = [&](auto... results) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        visit([&](auto... inputs) { map(i, results[i]..., inputs...); }, i);
      (Vector<typename Out::Stored, kWidth>::pack(results).store(locate(Out{}, 0)), ...);
    };
    compute(Array<Wide<typename Out::Stored>, kWidth>{}...);
  }
};

// A thread holds kCount vectors of kWidth elements. They lie kStride vectors apart, so that the
// accesses of neighbouring threads coalesce.
//
// A kRagged row need not start or end on a vector's boundary. The few elements before the first
// boundary and after the last one go to the row's first 2 * kWidth threads, one each.
template <class Rows, int kStride, int kWidth, int kCount, bool kRagged>
struct RowFragment {
  static_assert(!kRagged || kStride >= 2 * kWidth, "each element at an edge needs a thread");
  using Index = typename Rows::Index;
  template <int N> using Inputs = InputVectors<N, typename Rows::Outputs, typename Rows::Inputs>;

  RowValues<Rows> values;
  Index first;    // this thread's first vector
  Index head;     // the elements before the first whole vector
  Index vectors;  // the whole vectors in the row, or 0 if there is no such row
  Index edge_column;
  Inputs<kWidth> held[kCount];
  Inputs<1> edge;

  // Issues all of the loads, and waits for none.
  OK_INLINE RowFragment(const Rows& rows, Index position, Index first_vector)
      : first(first_vector) {
    load(rows, position, true);
  }

  // Moves on to the same columns of a later row. The parameters are already here.
  OK_INLINE void advance_to(const Rows& rows, Index position) {
    static_assert(!kRagged, "a thread's columns would change from row to row");
    load(rows, position, false);
  }

  template <class Rule>
  OK_INLINE typename Rule::Summary summarize(const Rule& rule) {
    auto each = [&](auto f) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!is_inside(k)) continue;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) held[k].visit(f, i);
        held[k].keep_packed();
      }
      if (kRagged && edge_column >= 0) edge.visit(f, 0);
    };
    return rule.summarize(each, values);
  }

  // Maps the elements and stores them. A rule with column sums also passes its ColumnSums.
  template <class Rule, class... Sums>
  OK_INLINE void finish(const Rule& rule, typename Rule::Summary summary, Sums&... sums) const {
    auto f = rule.map(summary, values);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (!is_inside(k)) continue;
      held[k].store(locate(k), [&](int i, auto&... elements) { f(elements..., sums.at[k][i]...); });
    }
    if constexpr (kRagged) {
      if (edge_column >= 0) edge.store(locate_edge(), [&](int, auto&... all) { f(all...); });
    }
  }

 private:
  OK_INLINE void load(const Rows& rows, Index position, bool with_parameters) {
    bool exists = position < rows.space.count;
    values = {rows[exists ? position : 0], rows.length, exists && first == 0};
    Index length = exists ? rows.length : 0;
    auto* start = values.row.start(first_of(typename Rows::Inputs{}));
    head = kRagged ? smaller<Index>(length, -(u64(start) / sizeof(*start)) % kWidth) : 0;
    vectors = (length - head) / kWidth;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (is_inside(k)) held[k].load(locate(k), with_parameters);
    }
    if constexpr (kRagged) {
      edge_column = first < head ? first : first < 2 * kWidth ? first + vectors * kWidth : length;
      if (edge_column >= length) edge_column = -1;
      if (edge_column >= 0) edge.load(locate_edge());
    }
  }

  OK_INLINE bool is_inside(int k) const { return first + k * kStride < vectors; }

  OK_INLINE auto locate(int k) const {
    return [this, k](auto tensor, int i) {
      Index column = head + first * kWidth;
      if (kWidth == 1 || tensor.kAccess == RowAccess::kUnalignedParameter)
        return values.row.at(tensor, column + k * kStride * kWidth + i);
      return values.row.start(tensor) + column + k * kStride * kWidth;
    };
  }

  OK_INLINE auto locate_edge() const {
    return [this](auto tensor, int) { return values.row.at(tensor, edge_column); };
  }
};

template <class Rule, class W> using Partials = Array<W*, Rule::kColumnSums>;

// A thread's sums down its own columns, over the rows that it has met.
template <class Rule, class W, int kStride, int kWidth, int kCount>
struct ColumnSums {
  Array<W, Rule::kColumnSums> at[kCount][kWidth] = {};

  // Fills in one row of each sum's partials. A later launch adds the rows up in a fixed order.
  OK_INLINE void store(Partials<Rule, W> partials, i64 part, i64 length, i64 first_vector) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      i64 column = (first_vector + k * kStride) * kWidth;
      if (column >= length) continue;
#pragma unroll
      for (int sum = 0; sum < Rule::kColumnSums; ++sum) {
        Array<W, kWidth> values;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values[i] = at[k][i][sum];
        Vector<W, kWidth>::pack(values).store(partials[sum] + part * length + column);
      }
    }
  }
};

}  // namespace ok
