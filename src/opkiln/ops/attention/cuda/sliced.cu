// Decoding: up to 8 queries of a head, in 16 bits, against keys that are read once.
//
// That takes about as long as one trip to memory, so all of a block's warps make theirs at once,
// each for its own keys, and merge at the end. K and V go straight to the registers. Neither a dot
// product nor the order of O's columns minds a permutation, so every load is a whole vector.
//
// With kCluster, so many blocks share a head, and merge through each other's shared memory.
#include "ptx/cluster.cuh"
#include "split_kv.cuh"
#include "tensor_core.cuh"

namespace ok {

constexpr int kQueries = 8;

// What some of the keys give to four columns of one query, before the division by `sum`.
struct alignas(16) Share {
  Array<float, 4> o;
  float max, sum;
};

template <class Shares>
OK_INLINE Share merged(int count, Shares share) {
  Share all = {{}, -infinity<float>(), 0};
#pragma unroll 4
  for (int at = 0; at < count; ++at) all.max = quick_max(all.max, share(at).max);
#pragma unroll 4
  for (int at = 0; at < count; ++at) {
    Share one = share(at);
    float factor = quick_exp2((one.max - or_zero<float>(all.max)) * kLog2E);
    all.sum += factor * one.sum;
#pragma unroll
    for (int i = 0; i < 4; ++i) all.o[i] += factor * one.o[i];
  }
  return all;
}

// With g = lane / 4 and t = lane % 4, a thread holds these vectors of 8 elements:
//
//   Q, and each 8 keys of K   row g, and vector t of each four
//   each 16 keys of V         rows 2t, 2t + 1, 2t + 8 and 2t + 9, and vector g of each eight
template <int kKeys, int kMostWarps, int kCluster, class Params>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    attention_sliced(Params params, Partial<Params::kHead>* partials, int keys_of_split) {
  using T = typename Params::Stored;
  using Eight = Vector<T, 8>;
  constexpr int kHead = Params::kHead, kFours = kHead / 32, kEights = ceil_div(kHead, 64);
  __shared__ float maxima[kMostWarps][kQueries], sums[kMostWarps][kQueries];
  __shared__ Vector<float, 4> outputs[kMostWarps][kQueries][kHead / 4 + 1];
  int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  auto h = params.head(blockIdx.x / kCluster);
  int rank = blockIdx.x % kCluster;
  if constexpr (kCluster > 1) cluster_arrive();
  launch_dependents();
  wait_for_previous_grid();

  auto band = params.band(h);
  int begin = (blockIdx.y + rank) * keys_of_split;
  int end = begin + smaller(band.end_of_keys(params.queries - 1) - begin, keys_of_split);
  auto load = [](Matrix<const T> from, int row, int rows, int column, int columns) {
    Eight vector = {};
    if (row < rows && column < columns) vector = Eight::load(from.row(row) + column);
    return vector.words;
  };
  Array<u32, 4> q[kFours];
#pragma unroll
  for (int d = 0; d < kFours; ++d)
    q[d] = load(h.q, g, params.queries, 32 * d + 8 * t, params.qk_size);

  // Only the upper 8 rows of each accumulator are used. O's column 8 n + e is at o[e][n].
  OnlineSoftmax<16> softmax;
  Accumulator<16, 64 * kEights> o;
#pragma unroll 1
  for (int key = begin + warp * kKeys; key < end; key += warps * kKeys) {
    Array<u32, 4> k[kKeys / 8][kFours], v[kKeys / 4][kEights];
#pragma unroll
    for (int e = 0; e < kKeys / 8 * kFours; ++e) {
      int i = e / kFours, d = e % kFours;
      k[i][d] = load(h.k, key + 8 * i + g, end, 32 * d + 8 * t, params.qk_size);
    }
#pragma unroll
    for (int e = 0; e < kKeys / 4 * kEights; ++e) {
      int i = e / kEights, d = e % kEights;
      v[i][d] = load(h.v, key + i / 2 * 8 + 2 * t + i % 2, end, 64 * d + 8 * g, params.v_size);
    }
    __syncwarp();  // Without this, the assembler saves registers by loading a little at a time.

    // S = Q K^T, and P in its place.
    Accumulator<16, kKeys> s;
#pragma unroll
    for (int e = 0; e < kKeys / 4 * kFours; ++e) {
      int i = e % (kKeys / 8), d = e / (kKeys / 4), w = e / (kKeys / 8) % 2 * 2;
      mma_m16n8k16<T>(s.at[0][i], {q[d][w], 0, q[d][w + 1], 0}, {k[i][d][w], k[i][d][w + 1]});
    }
    s.each([&](float& x, int r, int c) {
      bool is_seen = r == 0 && band.holds(g, key + s.column(c));
      x = is_seen ? score(params, h, x, g, key + s.column(c)) : -infinity<float>();
    });
    softmax.exponentiate(params, s);

    // O += P V. The tensor cores want two keys of one column in a register.
    o.each([&](float& x, int r, int) { x = r ? 0 : x * softmax.factor[0]; });
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      auto p = Eight::pack(s.tile(16 * i)).words;
#pragma unroll
      for (int e = 0; e < 8 * kEights; ++e) {
        auto pair = [&](int row) {
          return __byte_perm(v[row][e / 8][e % 8 / 2], v[row + 1][e / 8][e % 8 / 2],
                             e % 2 ? 0x7632 : 0x5410);
        };
        mma_m16n8k16<T>(o.at[0][e], {p[0], 0, p[2], 0}, {pair(4 * i), pair(4 * i + 2)});
      }
    }
  }

  // Merge the warps, with a thread for each four columns of each query.
  float own_sum = softmax.row_sum(0);
  if (t == 0) maxima[warp][g] = softmax.row_max(params, 0), sums[warp][g] = own_sum;
#pragma unroll
  for (int e = 0; e < 4 * kEights; ++e) {
    int n = e / 2 % 2, first = e / 4 * 8 + e % 2 * 4, four = e / 4 * 16 + 4 * t + 2 * n + e % 2;
    auto at = [&](int i) { return o.at[0][first + i][n]; };
    if (four < kHead / 4)
      outputs[warp][g][four] = Vector<float, 4>::pack({at(0), at(1), at(2), at(3)});
  }
  __syncthreads();
  auto finish = [&](int e, Share share) {
    int query = e / (kHead / 4), four = e % (kHead / 4);
    float factor = params.finish_row(h, query, share.max, share.sum, four == 0);
#pragma unroll
    for (float& each : share.o.at) each *= factor;
    if (4 * four < params.v_size) Vector<T, 4>::pack(share.o).store(h.out.row(query) + 4 * four);
  };
  int count = params.queries * (kHead / 4);
  __shared__ Share inbox[kCluster > 1 ? kQueries * kHead / 4 : 1];
  if constexpr (kCluster > 1) cluster_wait();  // Every block has started, so its inbox exists.
#pragma unroll 1
  for (int e = threadIdx.x; e < count; e += blockDim.x) {
    int query = e / (kHead / 4), four = e % (kHead / 4);
    Share all = merged(warps, [&](int w) {
      auto values = Vector<float, 4>(outputs[w][query][four]).unpack();
      return Share{values, maxima[w][query], sums[w][query]};
    });
    if constexpr (kCluster > 1) {
      u32 to = cluster_address(&inbox[e - e % kCluster + rank], e % kCluster);
      store_in_cluster(to, all.o.at);
      store_in_cluster(to + sizeof(all.o), {all.max, all.sum});
    } else if (partials) {
      auto& own = partials[(i64(blockIdx.x) * gridDim.y + blockIdx.y) * params.queries + query];
      if (four == 0) own.max = all.max, own.sum = all.sum;
#pragma unroll
      for (int i = 0; i < 4; ++i) own.o[4 * four + i] = all.o[i];
    } else {
      finish(e, all);
    }
  }

  // Merge the blocks, each of which has been sent every kCluster-th four columns.
  if constexpr (kCluster > 1) {
    cluster_sync();
#pragma unroll 1
    for (int e = threadIdx.x * kCluster; e < count; e += blockDim.x * kCluster)
      finish(e + rank, merged(kCluster, [&](int block) { return inbox[e + block]; }));
  }
}

}  // namespace ok
