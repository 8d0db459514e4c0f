// The pointwise kernel at memory bandwidth: every thread keeps 16 bytes of each operand in flight.
//
// Where addresses and strides allow, that is one access of kWidth elements. Where they do not, it
// is kRepeat narrower accesses, a block apart so that they still coalesce, and all of them are
// issued before the first is used.
#pragma once
#include "operand.h"
#include "vector.cuh"

namespace ok {

// Where a thread has several vectors to store, such as four RGB pixels, its own stores would each
// fill half of a sector. Passing them through shared memory lets the warp store whole lines.
template <int kThreads, class Results>
OK_INLINE void store_by_warp(const Results& results, void* to) {
  using Part = Vector<u32, 4>;
  constexpr int kParts = sizeof(Results) / sizeof(Part);
  __shared__ Results staged[kThreads];
  int lane = threadIdx.x % 32;
  __syncwarp();
  staged[threadIdx.x] = results;
  __syncwarp();
  auto* from = reinterpret_cast<const Part*>(&staged[threadIdx.x - lane]);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    static_cast<Part*>(to)[part * 32 + lane - lane * kParts] = from[part * 32 + lane];
  }
}

// One operand's share of a thread's work, held in registers.
template <int kWidth, int kRepeat, class Operand>
struct Fragment {
  static constexpr Access kAccess = Operand::kAccess;
  static constexpr int kLoaded = kAccess == Access::kRepeated ? 1 : kWidth;
  using Element = typename Operand::Element;
  using Stored = Vector<typename Operand::Stored, kLoaded * Operand::kChannels>;

  Operand operand;
  Stored loaded[kRepeat];
  Array<Element, kLoaded> scattered[kRepeat];
  Array<Element, kLoaded> elements;

  // A backward vector starts at its last element.
  OK_INLINE auto address(i64 offset) const {
    return operand.data + operand.start + offset - (kAccess == Access::kBackward) * (kWidth - 1);
  }

  OK_INLINE void load(int r, i64 offset) {
    if constexpr (Operand::kIsOutput) {
    } else if constexpr (kAccess == Access::kScattered) {
      operand.read(scattered[r][0], offset);
    } else {
      loaded[r] = Stored::load(address(offset));
    }
  }

  OK_INLINE void unpack(int r) {
    if constexpr (Operand::kIsOutput) {
    } else if constexpr (kAccess == Access::kScattered) {
      elements = scattered[r];
    } else {
      elements = bit_cast<decltype(elements)>(loaded[r].unpack());
    }
  }

  OK_INLINE Element& operator[](int i) {
    return elements[kAccess == Access::kBackward ? kWidth - 1 - i : i % kLoaded];
  }

  // `dense`: the whole warp is storing, each lane right after the one before.
  template <int kThreads>
  OK_INLINE void store(i64 offset, bool dense) const {
    if constexpr (!Operand::kIsOutput) {
    } else if constexpr (kAccess == Access::kScattered) {
      operand.write(elements[0], offset);
    } else {
      Stored results = Stored::pack(bit_cast<typename Stored::Values>(elements));
      if constexpr (kWidth > 1 && Stored::kBytes > 16 && Stored::kAlignment == 16) {
        if (dense) return store_by_warp<kThreads>(results, address(offset));
      }
      results.store(address(offset));
    }
  }
};

// A functor with a loop of its own may overload this, to put that loop outside.
template <int kWidth, class F, class... Fragments>
OK_INLINE void apply_vector(const F& f, Fragments&... fragments) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) f(fragments[i]...);
}

template <int kThreads, int kWidth, int kRepeat, bool kWhole, class F, class Space,
          class... Fragments>
OK_INLINE void apply_block(const F& f, const Space& vectors, Fragments... fragments) {
  using Index = typename Space::Index;
  Index first = Index(blockIdx.x) * (kThreads * kRepeat) + threadIdx.x;
  typename Space::Offsets offsets[kRepeat];
#pragma unroll
  for (int r = 0; r < kRepeat; ++r) {
    offsets[r] = vectors.offsets(first + r * kThreads);
    int t = 0;
    if (kWhole || first + r * kThreads < vectors.count) (fragments.load(r, offsets[r][t++]), ...);
  }
#pragma unroll
  for (int r = 0; r < kRepeat; ++r) {
    if (!kWhole && first + r * kThreads >= vectors.count) return;
    (fragments.unpack(r), ...);
    apply_vector<kWidth>(f, fragments...);
    int t = 0;
    bool dense = Space::kDimensions == 1 && (first | 31) + r * kThreads < vectors.count;
    (fragments.template store<kThreads>(offsets[r][t++], dense), ...);
  }
}

// `vectors` counts whole vectors. One-dimensional data may have `tail` more elements after them.
template <int kThreads, int kWidth, int kRepeat, class F, class Space, class... Operands>
__global__ void __launch_bounds__(kThreads)
    pointwise_vectorized(F f, Space vectors, int tail, Operands... operands) {
  // All blocks but the last are whole, and without bounds checks their loads issue back to back.
  if (kRepeat > 1 && blockIdx.x + 1 < gridDim.x) {
    apply_block<kThreads, kWidth, kRepeat, true>(f, vectors,
                                                 Fragment<kWidth, kRepeat, Operands>{operands}...);
    return;
  }
  apply_block<kThreads, kWidth, kRepeat, false>(f, vectors,
                                                Fragment<kWidth, kRepeat, Operands>{operands}...);
  if (kWidth > 1 && Space::kDimensions == 1 && blockIdx.x + 1 == gridDim.x && threadIdx.x < tail) {
    i64 position = i64(vectors.count) * kWidth + threadIdx.x;
    i64 offsets[] = {position * operands.step...};
    apply_at(f, offsets, Slot<Operands>{operands}...);
  }
}

}  // namespace ok
