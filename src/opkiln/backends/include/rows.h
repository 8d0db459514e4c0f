// A call's tensors as rows along one dimension, with any strides. backends/rows.py builds these.
#pragma once
#include "indexing.h"

namespace ok {

// Names a tensor by its place in Rows, as in `constexpr Place<1> kX;`. Unlike a plain number, it
// also tells the compiler the tensor's element type.
template <int kNumber>
struct Place {
  OK_INLINE constexpr operator int() const { return kNumber; }
};

enum class RowAccess {
  kStreamed,            // Every row has its own elements.
  kParameter,           // All rows share the same elements, as with a norm's weight.
  kUnalignedParameter,  // The same, but it cannot be read in the streamed tensors' vectors.
};

template <int kNumber, class T, RowAccess kHow = RowAccess::kStreamed>
struct RowTensor : Place<kNumber> {
  using Stored = T;
  static constexpr RowAccess kAccess = kHow;
  static T element(Place<kNumber>);  // Only its type is ever used.
};

template <class... Tensors>
struct TensorList : Tensors... {
  static constexpr int kCount = sizeof...(Tensors);
  using Tensors::element...;
};

template <class First, class... Rest>
OK_INLINE First first_of(TensorList<First, Rest...>) {
  return {};
}

// Places count the outputs, then the inputs, then the tensors that hold one value for each row.
template <class Space, class Outputs, class Inputs, class PerRow> struct Rows;

template <class Space, class... Out, class... In, class... Values>
struct Rows<Space, TensorList<Out...>, TensorList<In...>, TensorList<Values...>> {
  using Index = typename Space::Index;
  using Outputs = TensorList<Out...>;
  using Inputs = TensorList<In...>;
  using All = TensorList<Out..., In..., Values...>;
  using Stored = typename decltype(first_of(Inputs{}))::Stored;  // the first input's element
  static constexpr int kInputs = Inputs::kCount, kTensors = All::kCount;
  template <int t> using StoredAt = decltype(All::element(Place<t>{}));

  void* data[kTensors];
  Space space;  // one position for each row
  Index length;
  Index steps[kTensors];  // between the elements of a row

  struct Row {
    void* data[kTensors];
    Index steps[kTensors];

    template <int t> OK_INLINE auto* start(Place<t>) const {
      return static_cast<StoredAt<t>*>(data[t]);
    }
    template <int t> OK_INLINE auto* at(Place<t> tensor, Index i) const {
      return start(tensor) + i * steps[t];
    }
    template <int t> OK_INLINE auto get(Place<t> tensor, Index i) const {
      return widen(*at(tensor, i));
    }
    template <int t, class W> OK_INLINE void set(Place<t> tensor, Index i, W value) const {
      *at(tensor, i) = narrow<StoredAt<t>>(value);
    }
  };

  OK_INLINE Row operator[](Index position) const {
    Row row;
    auto offsets = space.offsets(position);
    auto locate = [&](auto tensor) {
      row.data[tensor] =
          static_cast<typename decltype(tensor)::Stored*>(data[tensor]) + offsets[tensor];
      row.steps[tensor] = steps[tensor];
    };
    (locate(Out{}), ...);
    (locate(In{}), ...);
    (locate(Values{}), ...);
    return row;
  }
};

}  // namespace ok
