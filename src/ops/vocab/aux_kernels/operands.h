// Steps that move data between the caller's tensors and the products.
#pragma once

#include "base/team.h"
#include "ops/vocab/gemms.h"

namespace softfuse::loss {

// For each row of `out`. The rest of the last square of rows gets zeros.
struct PackRows {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int index) const {
    const int count = rows.value();
    if (index >= round_up(count, kSquare)) return;
    const Row row = index < count ? source[index] : Row{{}, 0};
    const float factor = factors && index < count ? factors[index] : 1;
    const auto pack = [&](int column) {
      Octet octet = row.load(column);
      octet.scale(factor);
      out.store(index, column, octet);
    };
    for_each_in<Team>({0, round_up(out.columns, kPanelColumns)}, pack, kOctet);
  }

  OrderedRows source;
  Extent rows;
  const float* factors;  // Null for 1
  Matrix out;
};

// For each column of a chunk, and for a square more.
struct PackColumnData {
  static constexpr bool kIsTeamwork = false;

  template <class Team>
  SOFTFUSE_INLINE void run(int index) const {
    const bool exists = index < columns.size();
    const int word = exists ? saved.word_in(columns.begin + index) : 0;
    if (out.bias) out.bias[index] = exists ? problem.bias.load_float(word) : 0;
    if (out.class_weight) out.class_weight[index] = exists ? problem.weight_of_class(word) : 0;
    if (out.word) out.word[index] = word;
  }

  Problem problem;
  Saved saved;
  Range columns;
  ColumnData out;
};

// Sums a matrix down its columns, to a row of `sums` for each. An item is an octet of a split.
struct SumColumns {
  static constexpr bool kIsTeamwork = false;

  SOFTFUSE_INLINE int octets() const { return greater(ceil_div(matrix.columns, kOctet), 1); }

  template <class Team>
  SOFTFUSE_INLINE void run(int item) const {
    const int split = item / octets();
    const int column = item % octets() * kOctet;
    const int count = rows.value();
    Octet sum{};
    for (int row = split; row < count; row += sums.splits) {
      if (needed.has(row, column)) sum.add(matrix.load(row, column), factors ? factors[row] : 1);
    }
    const Row out = Row::of_floats(sums.row(split, column), kOctet);
    if (adds) sum.add(out.load(0));
    out.store(0, sum);
  }

  Matrix matrix;
  Extent rows;
  NeededSquares needed;
  const float* factors;  // Null for 1
  Sums sums;
  bool adds;
};

// For each row: adds its splits, and rounds once.
struct RoundSums {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int index) const {
    if (index >= rows.value()) return;
    const Row row = out[index];
    const auto round = [&](int column) {
      Octet sum{};
      for (int split = 0; split < sums.splits; ++split) {
        sum.add(Row::of_floats(sums.row(split, index), row.width).load(column));
      }
      if (unit) sum.scale(*unit);
      row.store(column, sum);
    };
    for_each_in<Team>({0, row.width}, round, kOctet);
  }

  Sums sums;
  Extent rows;
  const float* unit;  // Null for 1
  OrderedRows out;
};

// For rows of one value.
struct RoundColumnSums : RoundSums {
  static constexpr bool kIsTeamwork = false;
};

// For each row.
struct ClearRows {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int index) const {
    if (token_at && token_at[index] != kNone) return;
    const Row row = rows[index];
    for_each_in<Team>(
        {0, row.width}, [&](int column) { row.store(column, {}); }, kOctet);
  }

  Rows rows;
  const int* token_at;  // If given, only the rows without a token are cleared.
};

}  // namespace softfuse::loss
