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
  kOwn,                 // Every row has its own elements.
  kParameter,           // All rows share the same elements, as with a norm's weight.
  kUnalignedParameter,  // The same, but it cannot be read in the other tensors' vectors.
  kAbsent,              // The call has no such tensor. It reads as kDefault, and keeps nothing.
};

// A tensor that lacks the row's dimension has kValues values for each row.
template <int kNumber, class T, RowAccess kHow, int kValuesOfRow, int kWhenAbsent>
struct RowTensor : Place<kNumber> {
  using Stored = T;
  static constexpr RowAccess kAccess = kHow;
  static constexpr bool kIsAbsent = kHow == RowAccess::kAbsent;
  static constexpr int kValues = kValuesOfRow, kDefault = kWhenAbsent;
  static RowTensor at(Place<kNumber>);  // Only its type is ever used.
};

template <class... Tensors>
struct TensorList : Tensors... {
  static constexpr int kCount = sizeof...(Tensors);
  using Tensors::at...;
};

template <class First, class... Rest>
OK_INLINE First first_of(TensorList<First, Rest...>) {
  return {};
}

// Places count through these four lists in turn. The last two lack the row's dimension.
template <class Space, class Outputs, class Inputs, class RowInputs, class RowOutputs> struct Rows;

template <class Space, class... Out, class... In, class... RowIn, class... RowOut>
struct Rows<Space, TensorList<Out...>, TensorList<In...>, TensorList<RowIn...>,
            TensorList<RowOut...>> {
  using Index = typename Space::Index;
  using Outputs = TensorList<Out...>;
  using Inputs = TensorList<In...>;
  using RowInputs = TensorList<RowIn...>;
  using All = TensorList<Out..., In..., RowIn..., RowOut...>;
  using Stored = typename decltype(first_of(Inputs{}))::Stored;  // the first input's element
  static constexpr int kInputs = Inputs::kCount, kTensors = All::kCount;
  template <int t> using TensorAt = decltype(All::at(Place<t>{}));
  template <int t> using StoredAt = typename TensorAt<t>::Stored;

  void* data[kTensors];
  Space space;  // one position for each row
  Index length;
  Index steps[kTensors];   // between the elements of a row
  Index starts[kTensors];  // of the first row

  struct Row {
    void* data[kTensors];
    Index steps[kTensors];
    Index position;  // Rows are counted in the memory order of the first tensor.

    template <int t> OK_INLINE auto* start(Place<t>) const {
      return static_cast<StoredAt<t>*>(data[t]);
    }
    template <int t> OK_INLINE auto* at(Place<t> tensor, Index i) const {
      return start(tensor) + i * steps[t];
    }
    template <int t> OK_INLINE Wide<StoredAt<t>> get(Place<t> tensor, Index i = 0) const {
      return TensorAt<t>::kIsAbsent ? TensorAt<t>::kDefault : widen(*at(tensor, i));
    }
    template <int t, class W> OK_INLINE void set(Place<t> tensor, Index i, W value) const {
      if (!TensorAt<t>::kIsAbsent) *at(tensor, i) = narrow<StoredAt<t>>(value);
    }
  };

  OK_INLINE Row operator[](Index position) const {
    Row row;
    row.position = position;
    auto offsets = space.offsets(position);
    auto locate = [&](auto tensor) {
      auto* first = static_cast<typename decltype(tensor)::Stored*>(data[tensor]);
      row.data[tensor] = first + (starts[tensor] + offsets[tensor]);
      row.steps[tensor] = steps[tensor];
    };
    (locate(Out{}), ...);
    (locate(In{}), ...);
    (locate(RowIn{}), ...);
    (locate(RowOut{}), ...);
    return row;
  }
};

}  // namespace ok
