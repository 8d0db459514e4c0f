// The loop behind the row operators. A task takes a row, a tile at a time: one pass for its summary
// and one for the map. A row of one tile is loaded once, and its parameters once for all rows.
//
// A rule is the twin of one in backends/include/row_rule.h, on tiles of float:
//
//   summarize(row, span, inputs)       returns a tile's Summary, and leaves the inputs as they are
//   merge(a, b)                        returns the Summary of two
//   conclude(summary, row)             stores the row outputs
//   map(summary, row, span, tiles)     `tiles` are the outputs, the inputs, then the column sums
#pragma once
#include "tiling.h"

namespace ok {

// The columns of a row that a tile holds.
struct Span {
  i64 first;
  int n;
  float *a, *b;  // spare tiles

  __mlu_func__ bool holds(i64 column) const { return first <= column && column < first + n; }
};

// The tensors are the outputs, the inputs, the row inputs and the row outputs.
template <class Rule, int kCount>
struct RowLoop : Tensors<kCount> {
  float* partials;       // a row of each column sum for each part, cleared beforehand
  i64 parts;             // into which the rows are dealt
  int defaults[kCount];  // what an absent tensor reads as, or -1 if it is there
  Rule rule;
};

// What a rule may know of its row. The row inputs and row outputs count on from 0.
template <class Loop, int kFirst>
struct RowOf {
  const Loop& loop;
  Place place;
  i64 length;

  template <class T = float>
  __mlu_func__ T value(int at, int i = 0) const {
    return loop.defaults[kFirst + at] < 0 ? *(T*)address(at, i) : loop.defaults[kFirst + at];
  }
  __mlu_func__ void store(int at, int i, float number) const {
    if (loop.defaults[kFirst + at] < 0) *(float*)address(at, i) = number;
  }
  __mlu_func__ char* address(int at, int i) const {
    return loop.patch(kFirst + at, place).data + i * loop.tensors[kFirst + at].steps[0];
  }
};

template <int kTile, int kOutputs, int kInputs, int kSums, int kCount, bool kSummarizes, class Rule>
__mlu_global__ void by_rows(RowLoop<Rule, kCount> t) {
  constexpr int kTiles = kOutputs + kInputs;
  __nram__ float buffers[kTiles + kSums][kTile], a[kTile], b[kTile];
  if (__is_mpu()) return;
  float* tiles[kTiles + kSums];
  for (int k = 0; k < kTiles + kSums; ++k) tiles[k] = buffers[k];
  const i64 across = t.tiling.across(), length = t.tiling.sizes[0];
  const i64 rows = t.tiling.count() / across;

  // An input's tile is loaded unless it already holds those very elements.
  const char* loaded[kTiles] = {};
  int loaded_count[kTiles] = {};

  for (i64 part = taskId; part < t.parts; part += taskDim) {
    for (i64 at = part; at < rows; at += t.parts) {
      const RowOf<RowLoop<Rule, kCount>, kTiles> row{t, t.tiling.at(at * across), length};
      typename Rule::Summary summary = {};
      for (int pass = !kSummarizes; pass < 1 + (kOutputs > 0); ++pass) {
        for (i64 tile = 0; tile < across && length; ++tile) {
          const Place place = t.tiling.at(at * across + tile);
          const Span span{place.column, place.columns, a, b};
          for (int k = kOutputs; k < kTiles; ++k) {
            const Patch patch = t.patch(k, place);
            if (loaded[k] == patch.data && loaded_count[k] >= span.n) continue;
            if (t.defaults[k] < 0) load(tiles[k], patch, a);
            if (t.defaults[k] >= 0) __bang_write_value(tiles[k], span.n, float(t.defaults[k]));
            loaded[k] = patch.data, loaded_count[k] = span.n;
          }
          if constexpr (kSummarizes) {
            if (pass == 0) {
              const auto own = t.rule.summarize(row, span, tiles + kOutputs);
              summary = tile ? Rule::merge(summary, own) : own;
              continue;
            }
          }
          if constexpr (kOutputs > 0) {
            // The sums of a row of one tile stay in NRAM from the part's first row to its last.
            float* sums = t.partials + part * length + span.first;
            for (int k = 0; k < kSums && (across > 1 || at == part); ++k)
              __memcpy(tiles[kTiles + k], sums + k * t.parts * length, 4 * span.n, GDRAM2NRAM);
            t.rule.map(summary, row, span, tiles);
            for (int k = 0; k < kOutputs; ++k) store(t.patch(k, place), tiles[k], a);
            for (int k = 0; k < kSums && (across > 1 || at + t.parts >= rows); ++k)
              __memcpy(sums + k * t.parts * length, tiles[kTiles + k], 4 * span.n, NRAM2GDRAM);
          }
        }
      }
      t.rule.conclude(summary, row);
    }
  }
}

}  // namespace ok
