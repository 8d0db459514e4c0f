// The attention of a decoding step, from the new token's Q, K and V to the output: the norm of each
// head, the rotary embedding, the append to the cache, and softmax(Q K^T) V.
//
// The cache's length is read on the device, so one launch in a CUDA graph serves every step. A
// block takes kHeads query heads that share their keys. Long caches are split among gridDim.x
// blocks (split-KV), and the last of those to finish merges their parts.
#include "ptx/dependent_launch.cuh"
#include "values.cuh"

namespace ok {

constexpr int kOwn = 8;  // A lane holds this many columns of a head.

// The new token's Q, K or V.
template <class T>
struct Heads {
  const T* start;
  Norm<T> norm;
  int sequence_step, head_step;
};

template <class T>
struct Attention {
  Heads<T> q, k, v;
  const T *cos, *sin;
  T *keys, *values, *out;  // The cache is (sequences, key heads, capacity, size).
  const bool* mask;
  const i64* length;
  float* parts;
  u32* tickets;  // These are zero between launches.
  int size, turned, table_step, mask_step, group, capacity, least_split;
  float scale, softcap;
};

// The state of an online softmax, with N columns of its output.
template <int N>
struct Partial {
  float max = -infinity<float>(), sum = 0;
  Array<float, N> o = {};

  // Raises the maximum to at least `other`, and returns what to subtract from a score.
  OK_INLINE float raise(float other) {
    float raised = quick_max(max, other), shift = raised == -infinity<float>() ? 0 : raised;
    float factor = quick_exp(max - shift);
    max = raised;
    sum *= factor;
#pragma unroll
    for (float& value : o.at) value *= factor;
    return shift;
  }

  OK_INLINE void add(float weight, float other_sum, const Array<float, N>& other_o) {
    sum += weight * other_sum;
#pragma unroll
    for (int e = 0; e < N; ++e) o[e] += weight * other_o[e];
  }

  OK_INLINE void merge(const Partial& other) {
    add(quick_exp(other.max - raise(other.max)), other.sum, other.o);
  }
};

// A warp normalizes and turns one head of the new token, rounding wherever the plain model does.
template <int kSize, class T>
OK_INLINE void prepare(const Attention<T>& p, const Heads<T>& from, int head, int turned, T* to) {
  constexpr int kEach = ceil_div(kSize, kWarp);
  const T* x = from.start + blockIdx.z * from.sequence_step + head * from.head_step;
  struct {
    T x, gain, partner, partner_gain, cos, sin;
  } at[kEach] = {};
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    int i = e * kWarp + threadIdx.x % kWarp, j = i < turned / 2 ? i + turned / 2 : i - turned / 2;
    if (i < p.size) at[e].x = x[i], at[e].partner = x[j];
    if (i < p.size && from.norm.weight)
      at[e].gain = from.norm.weight[i], at[e].partner_gain = from.norm.weight[j];
    if (int entry = blockIdx.z * p.table_step + i; i < turned)
      at[e].cos = p.cos[entry], at[e].sin = p.sin[entry];
  }
  float squares = 0;
#pragma unroll
  for (auto& each : at) squares += widen(each.x) * widen(each.x);
  Moments moments = {
      0, inverse_root(Combining<Plus>::across<kWarp>(squares) / p.size + from.norm.eps)};
  auto normalized = [&](T x, T gain) {
    return from.norm.weight ? rounded<T>(from.norm.applied(widen(x), moments, widen(gain)))
                            : widen(x);
  };
#pragma unroll
  for (int e = 0; e < kEach; ++e) {
    int i = e * kWarp + threadIdx.x % kWarp;
    float y = normalized(at[e].x, at[e].gain);
    float partner = normalized(at[e].partner, at[e].partner_gain) * (i < turned / 2 ? -1 : 1);
    if (i < turned) y = rounded<T>(y * widen(at[e].cos)) + rounded<T>(partner * widen(at[e].sin));
    if (i < kSize) to[i] = narrow<T>(y);
  }
}

// A head has at most kSize columns. A lane has kUnroll keys and values in flight at once.
template <class T, int kSize, int kHeads, int kUnroll, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarp, 2) decode_attend(Attention<T> p) {
  using Piece = Vector<T, kOwn>;
  constexpr int kLanes = kSize / kOwn, kKeysAtOnce = kWarps * kWarp / kLanes;
  static_assert(kLanes <= kWarp && kHeads + 2 <= kWarps, "a warp holds a head of the new token");
  __shared__ __align__(16) T fresh[kHeads + 2][kSize];  // The queries come before K and V.
  __shared__ float maxima[kWarps][kHeads], sums[kWarps][kHeads], outputs[kWarps][kHeads][kSize];
  __shared__ bool is_last;
  int warp = threadIdx.x / kWarp, column = threadIdx.x % kLanes * kOwn;
  int first_head = blockIdx.y * kHeads, key_head = first_head / p.group, heads = gridDim.y * kHeads;
  launch_dependents();

  // Earlier steps wrote the length and the old keys, so they can be read before the wait.
  int newest = *p.length, share = larger(p.least_split, ceil_div<int>(newest + 1, gridDim.x));
  int splits = ceil_div(newest + 1, share);
  int begin = blockIdx.x * share, end = smaller(begin + share, newest + 1);
  if (blockIdx.x >= splits) return;
  i64 origin = (i64(blockIdx.z) * (heads / p.group) + key_head) * p.capacity * p.size;
  Piece k[kUnroll], v[kUnroll];
  auto load = [&](int first) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      int key = first + u * kKeysAtOnce + threadIdx.x / kLanes;
      i64 at = origin + i64(key) * p.size + column;
      k[u] = v[u] = {};
      if (key < smaller(end, newest) && column < p.size)
        k[u] = Piece::load(p.keys + at), v[u] = Piece::load(p.values + at);
    }
  };
  load(begin);
  p.q.norm.prefetch(p.size);
  p.k.norm.prefetch(p.size);
  wait_for_previous_grid();

  bool is_seen[kUnroll];
  auto load_mask = [&](int first) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      int key = first + u * kKeysAtOnce + threadIdx.x / kLanes;
      is_seen[u] = key < end && p.mask[i64(blockIdx.z) * p.mask_step + key];
    }
  };
  load_mask(begin);

  // Prepare the new token. Every block takes its K and V from shared memory, and one appends them.
  if (warp < kHeads + 2) {
    Heads<T> from = warp < kHeads ? p.q : warp == kHeads ? p.k : p.v;
    int head = warp < kHeads ? first_head + warp : key_head;
    prepare<kSize>(p, from, head, warp <= kHeads ? p.turned : 0, fresh[warp]);
  }
  __syncthreads();
  if (blockIdx.x == 0 && first_head % p.group == 0 && threadIdx.x < kLanes && column < p.size) {
    i64 at = origin + i64(newest) * p.size + column;
    Piece::load(fresh[kHeads] + column).store(p.keys + at);
    Piece::load(fresh[kHeads + 1] + column).store(p.values + at);
  }

  // Each group of kLanes lanes runs an online softmax over its own keys.
  Partial<kOwn> own[kHeads];
#pragma unroll 1
  for (int first = begin; first < end; first += kUnroll * kKeysAtOnce) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (first + u * kKeysAtOnce + threadIdx.x / kLanes == newest)
        k[u] = Piece::load(fresh[kHeads] + column), v[u] = Piece::load(fresh[kHeads + 1] + column);
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      auto q = Piece::load(fresh[h] + column).unpack();
      float scores[kUnroll], max = -infinity<float>();
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        float score = 0;
#pragma unroll
        for (int e = 0; e < kOwn; ++e) score += q[e] * k[u].unpack()[e];
        score = Combining<Plus>::across<kLanes>(score) * p.scale;
        if (p.softcap) score = p.softcap * tanhf(score / p.softcap);
        scores[u] = is_seen[u] ? score : -infinity<float>();
        max = quick_max(max, scores[u]);
      }
      float shift = own[h].raise(max);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) own[h].add(quick_exp(scores[u] - shift), 1, v[u].unpack());
    }
    load(first + kUnroll * kKeysAtOnce);
    load_mask(first + kUnroll * kKeysAtOnce);
  }

  // Merge the groups of a warp, and then the warps. From here on a thread has one output at a time.
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
#pragma unroll
    for (int mask = kLanes; mask < kWarp; mask *= 2) own[h].merge(exchange(own[h], mask));
    if (threadIdx.x % kWarp == 0) maxima[warp][h] = own[h].max, sums[warp][h] = own[h].sum;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      if (threadIdx.x % kWarp < kLanes) outputs[warp][h][column + e] = own[h].o[e];
    }
  }
  __syncthreads();
  auto for_each_output = [&](auto visit) {
    for (int e = threadIdx.x; e < kHeads * p.size; e += kWarps * kWarp) {
      int at = (blockIdx.z * heads + first_head) * p.size + e;
      visit(e / p.size, e % p.size, at,
            reinterpret_cast<Partial<1>*>(p.parts) + i64(at) * gridDim.x);
    }
  };
  auto finish = [&](int at, const Partial<1>& all) {
    p.out[at] = narrow<T>(all.sum == 0 ? 0 : all.o[0] / all.sum);
  };
  for_each_output([&](int h, int i, int at, Partial<1>* parts) {
    Partial<1> all;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) all.max = quick_max(all.max, maxima[w][h]);
    float shift = all.raise(all.max);
#pragma unroll
    for (int w = 0; w < kWarps; ++w)
      all.add(quick_exp(maxima[w][h] - shift), sums[w][h], {outputs[w][h][i]});
    if (splits == 1) return finish(at, all);
    parts[blockIdx.x] = all;
  });
  if (splits == 1) return;

  // The block that draws the last ticket sees the parts of all, and merges them in a fixed order.
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = atomicInc(p.tickets + blockIdx.z * gridDim.y + blockIdx.y, splits - 1) == splits - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;
  for_each_output([&](int, int, int at, const Partial<1>* parts) {
    Partial<1> all;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) all.merge(parts[split]);
    finish(at, all);
  });
}

}  // namespace ok
