// A thread's fragment of a row, which stays in its registers between the summary and the map.
#pragma once
#include "rows/merging.cuh"
#include "vector.cuh"

namespace ok {

// Which inputs an operation is for.
enum class Only { kAll, kStreamed, kParameters };

// kWidth neighbouring elements of one input. 16-bit values stay packed until they are used.
template <class Tensor, int kWidth>
struct InputVector {
  using T = typename Tensor::Stored;
  static constexpr bool kIsStreamed = Tensor::kAccess == RowAccess::kOwn;
  Vector<T, kWidth> vector;

  // locate(tensor, i) is the address of element i.
  template <Only kOnly, class Locate>
  OK_INLINE void load(Locate locate) {
    if constexpr (Tensor::kIsAbsent ||
                  kOnly == (kIsStreamed ? Only::kParameters : Only::kStreamed)) {
    } else if constexpr (Tensor::kAccess == RowAccess::kUnalignedParameter) {
      Array<T, kWidth> elements;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) elements[i] = *locate(Tensor{}, i);
      vector = bit_cast<Vector<T, kWidth>>(elements);
    } else {
      vector = Vector<T, kWidth>::load(locate(Tensor{}, 0));
    }
  }

  // Loads a parameter. The cache takes as long for one element as for a vector, so an unaligned one
  // is cut from the two aligned vectors around it, wherever those lie within the tensor.
  template <class Row, class Locate>
  OK_INLINE void load_in_pairs(const Row& row, Locate locate) {
    using V = Vector<T, kWidth>;
    if constexpr (Tensor::kAccess == RowAccess::kUnalignedParameter && V::kBytes == 16) {
      const T *start = row.start(Tensor{}), *first = locate(Tensor{}, 0);
      u32 skip = u64(first) / sizeof(T) % kWidth;
      auto at = decltype(row.length)(first - start - skip);
      if (row.steps[Tensor{}] == 1 && at >= 0 && at + 2 * kWidth <= row.length) {
        vector = V::load(start + at).joined(V::load(start + at + kWidth), skip);
        return;
      }
    }
    load<Only::kParameters>(locate);
  }

  template <class Locate>
  OK_INLINE void prefetch(Locate locate) const {
    if (kIsStreamed) prefetch_to_l2(locate(Tensor{}, 0));
  }
  OK_INLINE void take_streamed(const InputVector& other) {
    if (kIsStreamed) vector = other.vector;
  }
  OK_INLINE void keep_packed() {
    if (!Tensor::kIsAbsent) vector.keep_packed();
  }
  OK_INLINE Wide<T> get(int i) const {
    return Tensor::kIsAbsent ? Tensor::kDefault : vector.unpack()[i];
  }
};

// One vector of each input, at the same columns.
template <int kWidth, class Outputs, class Inputs> struct InputVectors;

template <int kWidth, class... Out, class... In>
struct InputVectors<kWidth, TensorList<Out...>, TensorList<In...>> : InputVector<In, kWidth>... {
  template <Only kOnly = Only::kAll, class Locate>
  OK_INLINE void load(Locate locate) {
    (InputVector<In, kWidth>::template load<kOnly>(locate), ...);
  }
  template <class Row, class Locate>
  OK_INLINE void load_in_pairs(const Row& row, Locate locate) {
    (InputVector<In, kWidth>::load_in_pairs(row, locate), ...);
  }
  template <class Locate>
  OK_INLINE void prefetch(Locate locate) const {
    (InputVector<In, kWidth>::prefetch(locate), ...);
  }
  OK_INLINE void take_streamed(const InputVectors& other) {
    (InputVector<In, kWidth>::take_streamed(other), ...);
  }
  OK_INLINE void keep_packed() { (InputVector<In, kWidth>::keep_packed(), ...); }

  // Calls f with `first`, and then element i of each input.
  template <class F, class... First>
  OK_INLINE void visit(F&& f, int i, First&&... first) const {
    f(first..., InputVector<In, kWidth>::get(i)...);
  }

  // Replaces the first input's element i by f(i, inputs...).
  template <class F>
  OK_INLINE void update(F f) {
    using First = InputVector<decltype(first_of(TensorList<In...>{})), kWidth>;
    Array<Wide<typename First::T>, kWidth> values;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = f(i, InputVector<In, kWidth>::get(i)...);
    First::vector = decltype(First::vector)::pack(values);
  }

  // Stores a vector of each output. map(i, outputs&..., inputs...) computes their element i.
  template <class Locate, class Map>
  OK_INLINE void store(Locate locate, Map map) const {
    auto compute = [&](auto... results) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) visit(map, i, i, results[i]...);
      ((Out::kIsAbsent
            ? void()
            : Vector<typename Out::Stored, kWidth>::pack(results).store(locate(Out{}, 0))),
       ...);
    };
    compute(Array<Wide<typename Out::Stored>, kWidth>{}...);
  }
};

// A thread holds kCount vectors of kWidth elements. They lie kStride vectors apart, so that the
// accesses of neighbouring threads coalesce.
//
// A kRagged row need not start or end on a vector's boundary. The few elements before the first
// boundary and after the last one go to the row's first 2 * kWidth threads, one each.
template <class Rule, class Rows, int kStride, int kWidth, int kCount, bool kRagged>
struct RowFragment {
  static_assert(!kRagged || kStride >= 2 * kWidth, "each element at an edge needs a thread");
  using Index = typename Rows::Index;
  using Summary = typename Rule::Summary;
  template <int N> using Inputs = InputVectors<N, typename Rows::Outputs, typename Rows::Inputs>;

  const Rule& rule;
  bool exists;  // A block's last threads may be past the last row.
  RowValues<Rows> row;
  Index first;    // this thread's first vector
  Index head;     // the elements before the first whole vector
  Index vectors;  // the whole vectors in the row
  Index edge_column;
  Inputs<kWidth> held[kCount];
  Inputs<1> edge;

  OK_INLINE RowFragment(const Rule& rule, const Rows& rows, Index position, Index first_vector)
      : rule(rule),
        exists(position < rows.space.count),
        row(rows, rows[exists ? position : 0]),
        first(first_vector) {
    Index length = exists ? rows.length : 0;
    auto* start = row.start(first_of(typename Rows::Inputs{}));
    head = kRagged ? smaller<Index>(length, -(u64(start) / sizeof(*start)) % kWidth) : 0;
    vectors = (length - head) / kWidth;
    edge_column = first < head ? first : first < 2 * kWidth ? first + vectors * kWidth : length;
    if (!kRagged || edge_column >= length) edge_column = -1;
  }

  // Issues the loads, and waits for none unless the rule updates an input.
  template <Only kOnly = Only::kAll>
  OK_INLINE void load() {
    if (rule.skips(row)) {
      for (auto& each : held) each.take_streamed({});
      return edge.take_streamed({});
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (is_inside(k)) held[k].template load<kOnly>(locate(k));
    }
    if (edge_column >= 0) edge.template load<kOnly>(locate_edge());
    if constexpr (Rule::kUpdates) update();
  }

  OK_INLINE void prefetch() const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (is_inside(k)) held[k].prefetch(locate(k));
    }
  }

  // Moves on to the same columns of another row, and keeps the parameters. A ragged row must start
  // at the same place in a vector as this one.
  OK_INLINE void move_to(const RowFragment& next) {
    exists = next.exists, row = next.row, vectors = next.vectors;
    if (!exists) edge_column = -1;
  }
  OK_INLINE void take_streamed(const RowFragment& next) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) held[k].take_streamed(next.held[k]);
    if (kRagged) edge.take_streamed(next.edge);
  }

  OK_INLINE Summary summarize() {
    auto each = [&](auto g) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!is_inside(k)) continue;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) held[k].visit(g, i, column(k, i));
        held[k].keep_packed();
      }
      if (edge_column >= 0) edge.visit(g, 0, Column<Index>{edge_column, 0});
    };
    int count = edge_column >= 0;
#pragma unroll
    for (int k = 0; k < kCount; ++k) count += is_inside(k) ? kWidth : 0;
    return rule.summarize(part_of_row<Index>(typename Rows::Inputs{}, count, each), row);
  }

  // Stores the row outputs and this thread's part of the others. A rule with column sums also
  // passes its ColumnSums.
  template <bool kLoadsParameters = false, class... Sums>
  OK_INLINE void finish(Summary summary, Sums&... sums) {
    if (exists && first == 0) rule.conclude(summary, row);
    if constexpr (Rows::Outputs::kCount > 0) {
      auto f = rule.map(summary, row);
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (!is_inside(k)) continue;
        // A warp at the row's end loads in both ways, so pairs pay only where a row has many warps.
        if constexpr (kLoadsParameters && kStride >= 4 * kWarp) {
          held[k].load_in_pairs(row, locate(k));
        } else if constexpr (kLoadsParameters) {
          held[k].template load<Only::kParameters>(locate(k));
        }
        held[k].store(locate(k), [&](int i, auto&&... elements) {
          call_at(0, f, column(k, i), elements..., sums.at[k][i]...);
        });
      }
      if constexpr (kRagged) {
        Column<Index> at{edge_column, 0};
        if (edge_column >= 0)
          edge.store(locate_edge(),
                     [&](int, auto&&... all) { call_at(0, f, at, all..., sums.edge...); });
      }
    }
  }

  OK_INLINE bool is_inside(int k) const { return first + k * kStride < vectors; }

  OK_INLINE Column<Index> column(int k, int i) const {
    return {head + first * kWidth, k * kStride * kWidth + i};
  }

 private:
  OK_INLINE void update() {
    auto f = rule.update(row);
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (!is_inside(k)) continue;
      held[k].update([&](int i, auto... all) { return call_at(0, f, column(k, i), all...); });
    }
    Column<Index> at{edge_column, 0};
    if (edge_column >= 0) edge.update([&](int, auto... all) { return call_at(0, f, at, all...); });
  }

  OK_INLINE auto locate(int k) const {
    return [this, k](auto tensor, int i) {
      auto at = column(k, i);
      if (kWidth == 1 || tensor.kAccess == RowAccess::kUnalignedParameter)
        return row.at(tensor, at.first + at.offset);
      return row.start(tensor) + at.first + at.offset;
    };
  }

  OK_INLINE auto locate_edge() const {
    return [this](auto tensor, int) { return row.at(tensor, edge_column); };
  }
};

}  // namespace ok
