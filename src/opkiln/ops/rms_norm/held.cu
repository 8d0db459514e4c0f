// One read for each row: it waits in the registers of kLanes threads while its sums are found.
//
// In the gradient a thread keeps the same columns from row to row, so its weights and its partial
// sums stay in registers too. It asks for the next row before it works on this one.
#include "naive.cu"
#include "vector.cuh"

namespace ok {

// A thread's kCount vectors of one row, kLanes vectors apart. Outside the tensor they hold zeros.
template <class Rows, int kLanes, int kWidth, int kCount>
struct Share {
  using Run = Vector<typename Rows::Stored, kWidth>;
  using Index = typename Rows::Index;
  Run runs[kCount];

  static OK_INLINE Index column(int k) { return (k * kLanes + threadIdx.x % kLanes) * kWidth; }

  static OK_INLINE bool exists(const Rows& rows, Index position, int k) {
    return position < rows.space.count && column(k) < rows.length;
  }

  OK_INLINE Share(const Rows& rows, Index position, int tensor) {
    auto row = rows[smaller(position, rows.space.count - 1)];
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      runs[k] = Run::all(0);
      if (exists(rows, position, k)) runs[k] = Run::load(row.at(tensor, column(k)));
    }
  }

  OK_INLINE auto operator()(int k, int i) const { return runs[k].unpack()[i]; }

  OK_INLINE void keep_packed() {
#pragma unroll
    for (Run& run : runs) run.keep_packed();
  }

  template <class Body>
  static OK_INLINE void each(Body body) {
#pragma unroll
    for (int at = 0; at < kCount * kWidth; ++at) body(at / kWidth, at % kWidth);
  }

  // Writes result(k, i) to the output's row.
  template <class Result>
  static OK_INLINE void store(const Rows& rows, Index position, Result result) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (!exists(rows, position, k)) continue;
      typename Run::Values values;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = result(k, i);
      Run::pack(values).store(rows[position].at(0, column(k)));
    }
  }
};

template <int kThreads, int kLanes, int kWidth, int kCount, class Rows,
          class W = Wide<typename Rows::Stored>>
__global__ void __launch_bounds__(kThreads) rms_norm_held(Rows rows, W eps) {
  using Own = Share<Rows, kLanes, kWidth, kCount>;
  auto position = typename Rows::Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  Own x(rows, position, kX), w(rows, 0, kWeight);

  W squares = 0;
  Own::each([&](int k, int i) { squares += x(k, i) * x(k, i); });
  W r = rsqrt(group_reduce<kLanes, Combining<Plus>>(squares) / rows.length + eps);
  x.keep_packed();
  Own::store(rows, position, [&](int k, int i) { return x(k, i) * r * w(k, i); });
}

template <int kThreads, int kLanes, int kWidth, int kCount, class Rows,
          class W = Wide<typename Rows::Stored>>
__global__ void __launch_bounds__(kThreads) rms_norm_grad_held(Rows rows, W eps, W* partials) {
  using Own = Share<Rows, kLanes, kWidth, kCount>;
  using Index = typename Rows::Index;
  Index first = blockIdx.x * (kThreads / kLanes), parts = gridDim.x * (kThreads / kLanes);
  Index part = first + threadIdx.x / kLanes, position = part;
  Own w(rows, 0, kWeight), next_x(rows, position, kX), next_g(rows, position, kGrad);
  Array<W, kWidth> dw[kCount] = {};

  for (; first < rows.space.count; first += parts, position += parts) {
    Own x = next_x, g = next_g;
    next_x = Own(rows, position + parts, kX), next_g = Own(rows, position + parts, kGrad);

    Sums<W> sums = {};
    w.keep_packed();
    Own::each([&](int k, int i) { sums.add(x(k, i), g(k, i) * w(k, i)); });
    sums = group_reduce<kLanes, Combining<Plus>>(sums);
    if (kLanes > kWarp) __syncthreads();

    W r = rsqrt(sums.squares / rows.length + eps), mean = sums.dot * r / rows.length;
    x.keep_packed(), g.keep_packed(), w.keep_packed();
    Own::store(rows, position, [&](int k, int i) {
      W u = x(k, i) * r;
      dw[k][i] += g(k, i) * u;
      return r * (g(k, i) * w(k, i) - u * mean);
    });
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if (Own::column(k) >= rows.length) continue;
    Vector<W, kWidth>::pack(dw[k]).store(partials + i64(part) * rows.length + Own::column(k));
  }
}

}  // namespace ok
