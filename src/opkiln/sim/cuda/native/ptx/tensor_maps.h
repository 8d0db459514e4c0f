// TMA: copies of one box of a tensor, which a tensor map describes.
#pragma once
#include "copies.h"

namespace oksim::ptx {

// The 16-byte chunks of a row of `span` bytes are permuted by the address's bits from 7 up.
inline u32 swizzled(u32 address, u32 span) {
  return address ^ (address >> 7 & (span / 16 - 1)) << 4;
}

// The simulator's contents of a CUtensorMap, whose 128 bytes are opaque to programs.
struct TensorMap {
  static constexpr u32 kMark = 0x70614d54, kMostRank = 5;
  u32 mark;
  Type type;
  u8 rank, swizzle_span;  // The span is 16 with no swizzle.
  bool fills_with_nan;
  uintptr_t address;
  u64 sizes[kMostRank], strides[kMostRank];  // The strides are in bytes.
  unsigned short box[kMostRank];             // how many elements are copied
  u8 steps[kMostRank];

  size_t row_bytes() const { return box[0] * type.bytes(); }
  size_t rows() const {
    size_t count = 1;
    for (int d = 1; d < rank; ++d) count *= box[d];
    return count;
  }
};
static_assert(sizeof(TensorMap) <= 128);

// cuTensorMapEncodeTiled, with its enums as numbers. Returns why it cannot be done, or null.
inline const char* encode_tensor_map(void* to, u32 data_type, u32 rank, uintptr_t address,
                                     const u64* sizes, const u64* strides, const u32* box,
                                     const u32* steps, u32 swizzle, u32 fill) {
  static constexpr const char* kTypes[] = {"u8",  "u16", "u32", "s32", "u64",
                                           "s64", "f16", "f32", "f64", "bf16"};
  if (data_type >= std::size(kTypes) || swizzle > 3)
    return "the data type or the swizzle is unknown";
  if (address % 16) return "the tensor must be aligned to 16 bytes";
  if (rank - 1 >= TensorMap::kMostRank) return "the rank must be 1 to 5";
  TensorMap map{TensorMap::kMark, type_named(kTypes[data_type]),
                u8(rank),         u8(16 << swizzle),
                fill != 0,        address};
  if (fill && !map.type.is_float()) return "only floats can be filled with NaN";
  for (u32 d = 0; d < rank; ++d) {
    if (sizes[d] - 1 >= 1ull << 32) return "each size must be 1 to 2^32";
    if (d && (strides[d - 1] % 16 || strides[d - 1] >> 40))
      return "each stride must be a multiple of 16 bytes, and under 2^40";
    if (box[d] - 1 >= 256) return "each side of the box must be 1 to 256";
    if (steps[d] - 1 >= 8) return "each element stride must be 1 to 8";
    map.sizes[d] = sizes[d];
    map.strides[d] = d ? strides[d - 1] : map.type.bytes();
    map.steps[d] = d ? steps[d] : 1;
    map.box[d] = (box[d] + map.steps[d] - 1) / map.steps[d];
  }
  if (map.row_bytes() % 16) return "a row of the box must be a multiple of 16 bytes";
  if (swizzle && map.row_bytes() > map.swizzle_span)
    return "a row of the box is wider than the swizzle";
  memset(to, 0, 128);
  memcpy(to, &map, sizeof map);
  return nullptr;
}

// One copy between a tensor and a box in shared memory.
class BoxCopy {
 public:
  BoxCopy(u64 map_address, Vector corner, uintptr_t site) : site_(site) {
    require_kernel(site);
    on_access(map_address, sizeof map, false, site);
    memcpy(&map, reinterpret_cast<void*>(map_address), sizeof map);
    if (map.mark != TensorMap::kMark || corner.count != map.rank)
      fail_illegal(site, format("gives TMA no tensor map of %d dimensions", corner.count),
                   "make it with cuTensorMapEncodeTiled, and pass it as a __grid_constant__");
    if (map.swizzle_span > 16 && map.row_bytes() < map.swizzle_span)
      fail_unsupported(site, "a box narrower than its swizzle, which the simulator does not model");
    for (int d = 0; d < map.rank; ++d) corner_[d] = corner.at[d];
    if (corner_[0] * map.type.bytes() % 16)
      fail_illegal(site, format("starts a TMA box at column %d", corner_[0]),
                   "a box must start on a multiple of 16 bytes");
  }

  TensorMap map;

  size_t bytes() const { return map.rows() * map.row_bytes(); }
  bool starts_before_tensor() const { return *std::min_element(corner_, corner_ + map.rank) < 0; }

  // Calls visit(shared, global, inside) for each 16 bytes, of which `inside` lie in the tensor.
  template <class Visit>
  void for_each_chunk(const SharedPlace& box, Visit visit) const {
    require_aligned(box.offset, 128, site_);
    const uintptr_t start = box.address();
    const u32 window = box.window_address();
    const long long each = map.type.bytes(), width = map.sizes[0] * each;
    for (size_t row = 0, offset = 0; row < map.rows(); ++row) {
      uintptr_t global = map.address;
      bool is_inside = true;
      for (size_t d = 1, rest = row; d < map.rank; rest /= map.box[d++]) {
        u64 at = corner_[d] + rest % map.box[d] * map.steps[d];
        is_inside &= at < map.sizes[d];
        global += at * map.strides[d];
      }
      for (long long x = corner_[0] * each, end = x + map.row_bytes(); x < end;
           x += 16, offset += 16)
        visit(start + int(swizzled(window + offset, map.swizzle_span) - window), global + x,
              is_inside && x >= 0 ? std::clamp(width - x, 0ll, 16ll) : 0);
    }
  }

 private:
  const uintptr_t site_;
  int corner_[TensorMap::kMostRank];
};

void tensor_load(Mnemonic mnemonic, Register to, Register map, Vector corner, Register barrier,
                 Register blocks, Register) {
  const uintptr_t site = OKSIM_CALLER;
  const BoxCopy copy(map, corner, site);
  deliver(form_of(mnemonic), to, copy.bytes(), barrier, blocks, site,
          [&](Delivery& delivery, const SharedPlace& box) {
    copy.for_each_chunk(box, [&](uintptr_t shared, uintptr_t global, size_t inside) {
      unsigned short chunk[8];
      std::fill_n(chunk, 8, copy.map.fills_with_nan ? 0x7ff7 : 0);
      if (checking && inside) check(global, inside, false, Access::kPlain, site, false);
      if (counting && inside) counters.add_bulk(site, global, inside, false);
      memcpy(chunk, reinterpret_cast<void*>(global), inside);
      delivery.write(shared, chunk, 16);
    });
  });
}

// What lies outside the tensor is dropped, but only in whole chunks.
void tensor_store(Mnemonic mnemonic, Register map, Vector corner, Register from, Register) {
  const uintptr_t site = OKSIM_CALLER;
  const BoxCopy copy(map, corner, site);
  if (copy.starts_before_tensor())
    fail_illegal(site, "starts a TMA store at a negative coordinate");
  copy.for_each_chunk(shared_place(from, copy.bytes(), false, site),
                      [&](uintptr_t shared, uintptr_t global, size_t inside) {
    if (inside) store_run(form_of(mnemonic), copy.map.type, global, shared, 16, site);
  });
  stamp_reads(running->bulk_reads);
}

}  // namespace oksim::ptx
