// The GEMMs that a back end provides. Everything else is written once, in aux_kernels/.
#pragma once

#include "base/matrix.h"
#include "ops/vocab/records.h"

namespace softfuse::vocab {

// For each column of a vocabulary block, then zeros for one more tile. Null where not needed.
struct ColumnData {
  float* bias = nullptr;
  float* class_weight = nullptr;  // For smoothing
  int* vocab_id = nullptr;        // For the argmax
};

// hidden weight^T, for one chunk. Rows of `hidden` past the tokens are zeros.
struct LogitGemm {
  Matrix hidden;
  Matrix weight;
  GemmShape shape;
  LogitRule rule;
  ColumnData columns;
  Matrix out;
};

// What a tile tells about a token. Exponentials are against `reference_for(estimate, top)`.
struct alignas(8) TileSum {
  float top;
  float others;
};

struct alignas(16) TileExtras {
  float moment;
  float weighted_logits;
  int argmax;
};

// Sums each tile. If there is an `out`, it gets exponential x slope, or 0 for the target.
struct ForwardGemm : LogitGemm {
  SOFTFUSE_INLINE int64_t place_of(int tile, int row) const {
    return int64_t{tile} * hidden.rows + row;
  }

  Token* tokens;
  int first_column;
  TileSum* sums;
  TileExtras* extras;         // Null if nothing in them is wanted
  bool sums_moments = false;  // For the entropy
};

// For tokens without targets, and with no `out`. It stores the logits themselves, as rows of
// float32 that are -inf up to a whole panel. If it has no `sums`, that is all it does.
struct StoringGemm : ForwardGemm {
  Matrix stored;
};

// With gap = logit - reference, a logit's gradient, but for the target's, is row_factor x
//   ((factor + gap_factor x gap) x exp(gap) - smoothing x class weight
//    + divergence x the divergence's gradient) x slope.
struct alignas(16) RowGradient {
  float reference;
  float factor;
  float smoothing;
  float gap_factor;    // From the entropy
  float target_entry;  // The target's gradient over row_factor
  float divergence = 0;
};

// Writes the gradients over their row factors to `out`. The targets' are fixed up afterwards.
struct BackwardGemm : LogitGemm {
  const RowGradient* row_gradients;
  bool has_gap_factors;
};

// Float32 sums, in `splits` parts.
struct Sums {
  SOFTFUSE_INLINE explicit operator bool() const { return data != nullptr; }
  SOFTFUSE_INLINE float* row(int split, int index) const {
    return data + (int64_t{split} * rows + index) * pitch;
  }

  float* data = nullptr;
  int rows = 0;
  int pitch = 0;
  int splits = 1;
};

// A caller's rows in our order: row i is `rows[first + i]`, or `rows[order[first + i]]`.
struct OrderedRows {
  SOFTFUSE_INLINE Row operator[](int index) const {
    return rows[order ? order.element<int>(first + index) : first + index];
  }

  Rows rows;
  int first = 0;
  View<1> order{};
};

// logits right, or logits^T right. The result goes to `sums` if there are any, or else to `out`,
// times `*unit`.
struct GradientGemm {
  Matrix logits;
  bool is_transposed = false;
  Matrix right;
  GemmShape shape;
  const float* row_factors = nullptr;  // Null for 1
  Sums sums;
  bool adds;
  OrderedRows out{};
  const float* unit = nullptr;
};

}  // namespace softfuse::vocab
