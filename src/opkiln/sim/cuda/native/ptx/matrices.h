// ldmatrix, stmatrix, mma.sync and wgmma. A product is summed in double and rounded once.
//
// A warp's fragments are dealt out in groups of four lanes: lane l has row l / 4, and the row 8
// below it, and the (l % 4)th word of every four words along that row.
#pragma once
#include "../barriers.h"
#include "tensor_maps.h"

namespace oksim::ptx {

// Moves of 8 x 8 matrices of 16-bit elements. Lane 8 i + r has the address of row r of matrix i.
struct MatrixMove {
  Vector registers;
  unsigned short* row;
  bool transposes;

  static unsigned short& element(MatrixMove* (&all)[32], int matrix, int lane, int half) {
    int row = lane / 4, column = lane % 4 * 2 + half;
    if (all[0]->transposes) std::swap(row, column);
    return all[8 * matrix + row]->row[column];
  }
  static void load(MatrixMove* (&all)[32]) {
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < all[0]->registers.count; ++i)
        all[lane]->registers.at[i] = element(all, i, lane, 0) | u32(element(all, i, lane, 1)) << 16;
  }
  static void store(MatrixMove* (&all)[32]) {
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 2 * all[0]->registers.count; ++i)
        element(all, i / 2, lane, i % 2) = all[lane]->registers.at[i / 2] >> i % 2 * 16;
  }
};

inline MatrixMove matrix_move(const Form& f, Vector registers, u64 row, bool writes,
                              uintptr_t site) {
  require_kernel(site);
  if (registers.count != (f.has("x4"_w) ? 4 : f.has("x2"_w) ? 2 : 1))
    fail_illegal(site, format("gives %s %d registers", f.text, registers.count));
  // The warp meets first, since the lanes move each other's rows.
  if (checking) join_warp(kWholeWarp, nothing_to_combine, nullptr, site);
  if (running->lane() >= 8u * registers.count) return {registers, nullptr, f.has("trans"_w)};
  row = shared_place(row, 16, false, site).address();
  require_aligned(row, 16, site);
  on_access(row, 16, writes, site);
  return {registers, reinterpret_cast<unsigned short*>(row), f.has("trans"_w)};
}

void ldmatrix(Mnemonic mnemonic, Vector to, Register row) {
  MatrixMove mine = matrix_move(form_of(mnemonic), to, row, false, OKSIM_CALLER);
  with_whole_warp<MatrixMove, MatrixMove::load>(mine, OKSIM_CALLER);
}

void stmatrix(Mnemonic mnemonic, Register row, Vector values) {
  MatrixMove mine = matrix_move(form_of(mnemonic), values, row, true, OKSIM_CALLER);
  with_whole_warp<MatrixMove, MatrixMove::store>(mine, OKSIM_CALLER);
}

inline void transpose_lanes(Exchange* (&all)[32]) {
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2; ++half) {
      u64 source = all[(lane % 4 * 2 + half) * 4 + lane / 8]->value;
      all[lane]->result |= (source >> lane / 4 % 2 * 16 & 0xffff) << half * 16;
    }
}

Register movmatrix(Mnemonic, Register value) {
  Exchange mine{value};
  with_whole_warp<Exchange, transpose_lanes>(mine, OKSIM_CALLER);
  return mine.result;
}

// One warp's product: up to 16 rows of a, by b, with up to 256 columns and 64 steps of k.
struct Tile {
  static constexpr int kMostK = 64;
  int rows, columns, depth;
  double a[16][kMostK];
  double b[32 * 256];  // [k * columns + column]

  static int per_register(const Type& type) { return std::max(32 / type.bits, 1); }
  static double value(const Type& type, u64 bits) {
    return type.is_float() ? decode(type, bits) : double((long long)type.extended(bits));
  }

  // Calls put(line, k, value) for a lane's elements. A line is a row of a or a column of b.
  template <class Put>
  static void unpack(const Type& type, Vector fragment, int lane, int lines, Put put) {
    const int each = per_register(type), halves = lines / 8;
    for (int r = 0; r < fragment.count; ++r)
      for (int j = 0; j < each; ++j)
        put(lane / 4 + r % halves * 8, (r / halves * 4 + lane % 4) * each + j,
            value(type, type.lane(fragment.at[r], j)));
  }

  void take_a(const Type& type, Vector fragment, int lane) {
    unpack(type, fragment, lane, rows, [&](int row, int k, double x) { a[row][k] = x; });
  }

  // Calls finish(lane, i, sum) for the ith element that each lane has of the product.
  template <class Finish>
  void multiply(Finish finish) const {
    for (int row = 0; row < rows; ++row) {
      double sums[256];
      std::fill_n(sums, columns, 0.0);
      for (int k = 0; k < depth; ++k)
        for (int first = 0; first < columns; first += 8)
#pragma GCC unroll 8
          for (int j = 0; j < 8; ++j) sums[first + j] += a[row][k] * b[k * columns + first + j];
      for (int column = 0; column < columns; ++column)
        finish(row % 8 * 4 + column % 8 / 2, column / 8 * (rows / 4) + row / 8 * 2 + column % 2,
               sums[column]);
    }
  }
};

inline u64 accumulated(const Form& f, double sum) {
  const Type& type = f.type();
  if (type.is_float()) return encode(type, sum);
  return u32((long long)(f.has("satfinite"_w) ? std::clamp(sum, -0x1p31, 0x1p31 - 1) : sum));
}

struct Mma {
  const Form& form;
  Vector d, a, b, c;

  static void combine(Mma* (&all)[32]) {
    const Form& f = all[0]->form;
    const Type &to = f.types[0], &from = f.types[3];
    Tile tile;
    tile.rows = f.m, tile.columns = f.n, tile.depth = f.k;
    for (int lane = 0; lane < 32; ++lane) {
      tile.take_a(f.types[1], all[lane]->a, lane);
      Tile::unpack(f.types[2], all[lane]->b, lane, 8,
                   [&](int column, int k, double x) { tile.b[k * 8 + column] = x; });
    }
    const int in = Tile::per_register(from), out = Tile::per_register(to);
    tile.multiply([&](int lane, int i, double sum) {
      sum += Tile::value(from, from.lane(all[lane]->c.at[i / in], i % in));
      all[lane]->d.at[i / out] |= accumulated(f, sum) << i % out * to.bits;
    });
  }
};

inline void require_fragment(const Form& f, Vector fragment, const Type& type, int elements,
                             uintptr_t site) {
  if (!type.kind || fragment.count * Tile::per_register(type) * 32 != elements)
    fail_illegal(site, format("gives %s a fragment of %d registers", f.text, fragment.count));
}

void mma(Mnemonic mnemonic, Vector d, Vector a, Vector b, Vector c) {
  const Form& f = form_of(mnemonic);
  require_kernel(OKSIM_CALLER);
  require_fragment(f, d, f.types[0], f.m * f.n, OKSIM_CALLER);
  require_fragment(f, a, f.types[1], f.m * f.k, OKSIM_CALLER);
  require_fragment(f, b, f.types[2], f.k * f.n, OKSIM_CALLER);
  require_fragment(f, c, f.types[3], f.m * f.n, OKSIM_CALLER);
  if (counting) counters.add_product(OKSIM_CALLER, f.m * f.n * f.k, f.types[1].bits);
  Mma mine{f, d, a, b, c};
  with_whole_warp<Mma, Mma::combine>(mine, OKSIM_CALLER);
}

// A wgmma operand in shared memory, as its 64-bit descriptor lays it out.
class SharedOperand {
 public:
  SharedOperand(u64 descriptor, const Type& type, bool is_k_major, uintptr_t site)
      : type_(type),
        is_k_major_(is_k_major),
        site_(site),
        start_(field(descriptor, 0)),
        leading_(field(descriptor, 16)),
        stride_(field(descriptor, 32)),
        span_(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        first_(shared_place(swizzled(start_, span_), 16, false, site)),
        base_(first_.address() - swizzled(start_, span_)) {
    if (descriptor >> 49 & 7)
      fail_unsupported(site, "a descriptor with a base offset, which the simulator does not model");
  }

  // Calls visit(address, line, k) for each 16 bytes of these lines, which start at (line, k).
  template <class Visit>
  void for_each_chunk(int first_line, int lines, Visit visit) const {
    const int each = type_.bytes(), depth = 32 / each;
    const int line_step = is_k_major_ ? 1 : 16 / each, k_step = is_k_major_ ? 16 / each : 1;
    const Region& region = first_.region();
    for (int line = first_line; line < first_line + lines; line += line_step) {
      for (int k = 0; k < depth; k += k_step) {
        uintptr_t address = base_ + swizzled(start_ + offset(line, k), span_);
        if (!region.holds(address, 16)) fail_out_of_bounds(address, 16, false, site_);
        visit(address, line, k);
      }
    }
  }

  template <class Put>
  void read(int first_line, int lines, Put put) const {
    for_each_chunk(first_line, lines, [&](uintptr_t address, int line, int k) {
      u64 words[2];
      memcpy(words, reinterpret_cast<void*>(address), 16);
      for (u64 word : words)
        for (int i = 0; i < 64 / type_.bits; ++i, ++(is_k_major_ ? k : line))
          put(line, k, Tile::value(type_, type_.lane(word, i)));
    });
  }

  // Only the first line must hold values. A kernel may load just the lines whose results it keeps.
  void start_reading(int first_line, int lines) const {
    for_each_chunk(first_line, lines, [&](uintptr_t address, int line, int) {
      start_read(running->wgmma_reads, running->history.wgmma_groups, address, 16, site_,
                 line == 0);
    });
  }

 private:
  const Type& type_;
  const bool is_k_major_;
  const uintptr_t site_;
  const u32 start_, leading_, stride_, span_;
  const SharedPlace first_;
  const uintptr_t base_;

  static u32 field(u64 descriptor, int shift) { return (descriptor >> shift & 0x3fff) * 16; }

  // Memory is made of atoms of 8 rows of `span_` bytes. The two strides lead from atom to atom.
  u32 offset(u32 line, u32 k) const {
    const u32 row = is_k_major_ ? line : k, byte = (is_k_major_ ? k : line) * type_.bytes();
    const bool swaps = !is_k_major_ && span_ == 16;
    return row % 8 * span_ + byte % span_ + row / 8 * (swaps ? leading_ : stride_) +
           byte / span_ * (swaps ? stride_ : leading_);
  }
};

// Each warp computes its own 16 rows of a warpgroup's product.
struct Wgmma {
  const Form& form;
  Vector accumulators, a;
  u64 b;
  bool accumulates, negates, a_is_k_major, b_is_k_major;
  uintptr_t site;

  bool is_a_shared() const { return a.count == 1; }
  SharedOperand shared_a() const { return {a.at[0], form.types[1], a_is_k_major, site}; }
  SharedOperand shared_b() const { return {b, form.types[2], b_is_k_major, site}; }
  static int first_row() { return running->id / 32 % 4 * 16; }

  static void combine(Wgmma* (&all)[32]) {
    const Wgmma& w = *all[0];
    const Form& f = w.form;
    Tile tile;
    tile.rows = 16, tile.columns = f.n, tile.depth = f.k;
    if (w.is_a_shared()) {
      w.shared_a().read(first_row(), 16,
                        [&](int row, int k, double x) { tile.a[row % 16][k] = x; });
    } else {
      for (int lane = 0; lane < 32; ++lane) tile.take_a(f.types[1], all[lane]->a, lane);
    }
    w.shared_b().read(0, f.n, [&](int column, int k, double x) { tile.b[k * f.n + column] = x; });
    const Type& type = f.type();
    const int each = Tile::per_register(type), bytes = type.bytes();
    tile.multiply([&](int lane, int i, double sum) {
      char* element =
          reinterpret_cast<char*>(all[lane]->accumulators.at[i / each]) + i % each * bytes;
      u64 bits =
          bytes == 4 ? *reinterpret_cast<u32*>(element) : *reinterpret_cast<uint16_t*>(element);
      bits =
          accumulated(f, (w.negates ? -sum : sum) + (w.accumulates ? Tile::value(type, bits) : 0));
      bytes == 4 ? memcpy(element, &bits, 4) : memcpy(element, &bits, 2);
    });
  }

  // From here to the wait, the accumulators and the operands belong to the tensor cores.
  void start_checking() const {
    std::vector<AsyncUse>& watched = running->accumulators;
    running->history.has_leftovers = true;
    for (int i = 0; i < accumulators.count; ++i) {
      if (i && watched.back().address + watched.back().bytes == accumulators.at[i]) {
        watched.back().bytes += 4;
      } else {
        watched.push_back({accumulators.at[i], 4, running->history.wgmma_groups, 0, site});
      }
    }
    if (running->lane()) return;
    if (is_a_shared()) shared_a().start_reading(first_row(), 16);
    if (first_row() == 0) shared_b().start_reading(0, form.n);
    stamp_reads(running->wgmma_reads);
  }
};

void wgmma(Mnemonic mnemonic, Vector accumulators, Vector a, Register b, Register accumulates,
           Register sign_of_a, Register sign_of_b, Register first_transposed,
           Register second_transposed) {
  const Form& f = form_of(mnemonic);
  const uintptr_t site = OKSIM_CALLER;
  require_kernel(site);
  require_fragment(f, accumulators, f.type(), 16 * f.n, site);
  if (f.k * f.types[1].bits != 256) fail_illegal(site, format("runs %s, whose k is wrong", f.text));
  // Only an operand in shared memory can be transposed, so with a in registers, the flag is b's.
  const bool is_a_shared = a.count == 1;
  if (!is_a_shared) require_fragment(f, a, f.types[1], 16 * f.k, site);
  if (counting) counters.add_product(site, 16 * f.n * f.k, f.types[1].bits);
  Wgmma mine{f,
             accumulators,
             a,
             b,
             accumulates != 0,
             int(sign_of_a) != int(sign_of_b),
             !first_transposed,
             !(is_a_shared ? second_transposed : first_transposed),
             site};
  with_whole_warp<Wgmma, Wgmma::combine>(mine, site);
  if (checking) mine.start_checking();
}

void wgmma_fence(Mnemonic) { join_warp(kWholeWarp, nothing_to_combine, nullptr, OKSIM_CALLER); }

void wgmma_commit(Mnemonic) {
  require_kernel(OKSIM_CALLER);
  ++running->history.wgmma_groups;
}

// A product ends for its whole warpgroup at once, so one thread may then release its operands.
void wgmma_wait(Mnemonic, Register groups_left) {
  require_kernel(OKSIM_CALLER);
  const u32 committed = running->history.wgmma_groups;
  end_reads(running->wgmma_reads, committed, groups_left);
  end_groups(running->accumulators, committed, groups_left, [](const AsyncUse&) {});
  named_barrier(barrier_of_warpgroup(), 128, true, false, OKSIM_CALLER);
}

}  // namespace oksim::ptx
