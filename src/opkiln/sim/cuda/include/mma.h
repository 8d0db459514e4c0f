// wmma. Which lane holds which element of a fragment is unspecified in CUDA; here each holds an
// equal run of the row-major tile.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

namespace detail {

template <class First, class Second> constexpr bool kSame = false;
template <class First> constexpr bool kSame<First, First> = true;
template <class Element> struct Stored {
  using type = Element;
};
template <> struct Stored<precision::tf32> {
  using type = float;
};

// tf32 is a float whose 13 lowest bits are ignored.
inline float as_tf32(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }

template <class Element>
constexpr bool has_shape(int m, int n, int k) {
  bool usual = k == 16 && m * n == 256 && m >= 8 && n >= 8, of_tf32 = m == 16 && n == 16 && k == 8;
  if (kSame<Element, double>) return m == 8 && n == 8 && k == 4;
  return kSame<Element, precision::tf32> ? of_tf32 : usual || (kSame<Element, float> && of_tf32);
}

}  // namespace detail

template <class Use, int kM, int kN, int kK, class Element, class Order = void>
struct fragment {
  static_assert(detail::has_shape<Element>(kM, kN, kK),
                "wmma has no fragment of this shape and type");
  using element_type = typename detail::Stored<Element>::type;
  using storage_element_type = element_type;
  static constexpr int rows = detail::kSame<Use, matrix_b> ? kK : kM,
                       columns = detail::kSame<Use, matrix_a> ? kK : kN;
  static constexpr int num_elements = rows * columns / 32, num_storage_elements = num_elements;
  element_type x[num_elements];

  // Where x[i] lies in a matrix in memory.
  OKSIM_INLINE static size_t offset(int i, unsigned stride, layout_t layout) {
    size_t position = oksim::lane() * num_elements + i, row = position / columns,
           column = position % columns;
    return layout == mem_row_major ? row * stride + column : column * stride + row;
  }

  OKSIM_INLINE static void require_aligned(const element_type* matrix, unsigned stride) {
    oksim::require_aligned(matrix, sizeof(element_type) == 1 ? 8 : 16);
    oksim::require_aligned(matrix + stride, sizeof(element_type) == 1 ? 8 : 16);
  }

  OKSIM_INLINE static void begin(const element_type* matrix, unsigned stride, layout_t layout,
                                 bool writes) {
    const size_t lines = layout == mem_row_major ? rows : columns, each = sizeof(element_type);
    oksim::begin_tile(matrix, stride * each, rows * columns / lines * each, lines, writes);
  }

  OKSIM_INLINE void widen(double* wide) const {
    for (int i = 0; i < num_elements; ++i)
      wide[i] = detail::kSame<Element, precision::tf32> ? detail::as_tf32(x[i]) : double(x[i]);
  }
};

inline float __float_to_tf32(float x) {
  return __uint_as_float(oksim::ptx::cvt("cvt.rna.tf32.f32", __float_as_uint(x)));
}

template <class Fragment>
OKSIM_INLINE void fill_fragment(Fragment& tile, const typename Fragment::element_type& value) {
  for (auto& element : tile.x) element = value;
}

template <class Fragment>
OKSIM_INLINE void load_matrix_sync(Fragment& tile, const typename Fragment::element_type* from,
                                   unsigned stride, layout_t layout) {
  tile.require_aligned(from, stride);
  __syncwarp();
  tile.begin(from, stride, layout, false);
  for (int i = 0; i < tile.num_elements; ++i) tile.x[i] = from[tile.offset(i, stride, layout)];
  oksim::end_tile();
  __syncwarp();
}

template <class Use, int kM, int kN, int kK, class Element, class Order>
OKSIM_INLINE void load_matrix_sync(fragment<Use, kM, kN, kK, Element, Order>& tile,
                                   const typename detail::Stored<Element>::type* from,
                                   unsigned stride) {
  static_assert(!detail::kSame<Order, void>,
                "loading an accumulator needs mem_row_major or mem_col_major");
  load_matrix_sync(tile, from, stride,
                   detail::kSame<Order, row_major> ? mem_row_major : mem_col_major);
}

template <class Fragment>
OKSIM_INLINE void store_matrix_sync(typename Fragment::element_type* to, const Fragment& tile,
                                    unsigned stride, layout_t layout) {
  tile.require_aligned(to, stride);
  __syncwarp();
  tile.begin(to, stride, layout, true);
  for (int i = 0; i < tile.num_elements; ++i) to[tile.offset(i, stride, layout)] = tile.x[i];
  oksim::end_tile();
  __syncwarp();
}

template <int kM, int kN, int kK, class Result, class Input, class OrderOfA, class OrderOfB,
          class Sum>
OKSIM_INLINE void mma_sync(fragment<accumulator, kM, kN, kK, Result>& d,
                           const fragment<matrix_a, kM, kN, kK, Input, OrderOfA>& a,
                           const fragment<matrix_b, kM, kN, kK, Input, OrderOfB>& b,
                           const fragment<accumulator, kM, kN, kK, Sum>& c, bool = false) {
  double wide_a[16], wide_b[16], sums[8];
  a.widen(wide_a);
  b.widen(wide_b);
  c.widen(sums);
  oksim::multiply(kM, kN, kK, wide_a, wide_b, sums);
  for (int i = 0; i < d.num_elements; ++i) d.x[i] = sums[i];
}

}  // namespace nvcuda::wmma
