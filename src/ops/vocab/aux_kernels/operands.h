// Auxiliary kernels that move data between the caller's tensors and the GEMMs.
#pragma once

#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// For each row of `out`. The rest of the last tile of rows gets zeros.
struct PackRows {
  SOFTFUSE_INLINE void run(auto team, int index) const {
    const int count = rows.value();
    if (index >= round_up(count, kGemmTileSize)) return;
    const Row row = index < count ? source[index] : Row{{}, 0};
    const float factor = factors && index < count ? factors[index] : 1;
    for_each_in<kVecWidth>(team, {0, round_up(out.columns, kPanelColumns)}, [&](int column) {
      Vec8 vec = row.load(column);
      vec.scale(factor);
      out.store(index, column, vec);
    });
  }

  OrderedRows source;
  Extent rows;
  const float* factors;  // Null for 1
  Matrix out;
};

// For each column of a vocabulary block, and for a tile more.
struct PackColumnData {
  SOFTFUSE_INLINE void run(int index) const {
    const bool exists = index < columns.size();
    const int vocab_id = exists ? saved.vocab_id_in(columns.begin + index) : 0;
    if (out.bias) out.bias[index] = exists ? bias.load_float(vocab_id) : 0;
    if (out.class_weight) out.class_weight[index] = exists ? problem.weight_of_class(vocab_id) : 0;
    if (out.vocab_id) out.vocab_id[index] = vocab_id;
  }

  Problem problem;
  Saved saved;
  View<1> bias;
  Range columns;
  ColumnData out;
};

// Sums a matrix down its columns, to a row of `sums` for each. An item is a vector of a split.
struct SumColumns {
  SOFTFUSE_INLINE int vecs() const { return max(ceil_div(matrix.columns, kVecWidth), 1); }

  SOFTFUSE_INLINE void run(int item) const {
    const int split = item / vecs();
    const int column = item % vecs() * kVecWidth;
    const int count = rows.value();
    Vec8 sum{};
    for (int row = split; row < count; row += sums.splits) {
      if (needed.has(row, column)) sum.add(matrix.load(row, column), factors ? factors[row] : 1);
    }
    const Row out = Row::of_floats(sums.row(split, column), kVecWidth);
    if (adds) sum.add(out.load(0));
    out.store(0, sum);
  }

  Matrix matrix;
  Extent rows;
  NeededTiles needed;
  const float* factors;  // Null for 1
  Sums sums;
  bool adds;
};

// For each segment of each row: adds its splits, and rounds once.
struct RoundSums {
  static constexpr int kSegmentColumns = 256;

  SOFTFUSE_INLINE int segments() const { return ceil_div(sums.pitch, kSegmentColumns); }

  SOFTFUSE_INLINE void run(auto team, int item) const {
    const int index = item / segments();
    if (index >= rows.value()) return;
    const Row row = out[index];
    const Range columns = block_of({0, row.width}, item % segments(), kSegmentColumns);
    for_each_in<kVecWidth>(team, columns, [&](int column) {
      Vec8 sum = sums.total(index, column, row.width);
      if (unit) sum.scale(*unit);
      row.store(column, sum);
    });
  }

  Sums sums;
  Extent rows;
  const float* unit;  // Null for 1
  OrderedRows out;
};

// For rows of one value.
struct RoundColumnSums : RoundSums {
  SOFTFUSE_INLINE void run(int index) const { RoundSums::run(Solo{}, index); }
};

// For each row.
struct ClearRows {
  SOFTFUSE_INLINE void run(auto team, int index) const {
    if (token_at && token_at[index] != kNone) return;
    const Row row = rows[index];
    for_each_in<kVecWidth>(team, {0, row.width}, [&](int column) { row.store(column, {}); });
  }

  Rows rows;
  const int* token_at;  // If given, only the rows without a token are cleared.
};

}  // namespace softfuse::vocab
