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
  bool weights_differ = false;    // Otherwise each class has 1.
};

// hidden weight^T, for one chunk. Rows of `hidden` past the tokens are zeros.
struct LogitGemm {
  Matrix hidden;
  Matrix weight;
  GemmShape shape;
  LogitRule rule;
  ColumnData columns;
  Matrix out;
  const int* keeps = nullptr;  // If it points to 1, `out` gets the form that a forward pass keeps.

  SOFTFUSE_INLINE bool writes_kept_form() const { return keeps != nullptr && *keeps != 0; }
};

// How a float16 call keeps its exponentials, whose range float16 lacks. It has no sign, 7 bits of
// exponent and 9 of mantissa, and holds 2^-67 to 2^60.
struct KeptHalf {
  SOFTFUSE_INLINE static uint32_t pack(float low, float high) {
    const auto bits_of = [](float value) {
      return (bits_as<uint32_t>(value * 0x1p-59F) + (1U << (kShift - 1))) >> kShift;
    };
    return (bits_of(low) & 0xFFFF) | bits_of(high) << 16;
  }
  SOFTFUSE_INLINE explicit operator float() const {
    return bits_as<float>(uint32_t{bits} << kShift) * 0x1p59F;
  }

  static constexpr int kShift = 14;
  uint16_t bits;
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
    return int64_t{row} * row_tiles + tile;
  }

  Token* tokens;
  int first_column;
  int row_tiles;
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
  SOFTFUSE_INLINE Vec8 total(int index, int column, int width) const {
    Vec8 sum{};
    if (pitch % kVecWidth != 0) {
      for (int split = 0; split < splits; ++split)
        sum.add(Row::of_floats(row(split, index), width).load(column));
      return sum;
    }
    SOFTFUSE_UNROLL_BY_4
    for (int split = 0; split < splits; ++split)
      sum.add(Row::of_floats(row(split, index), width).load_whole<float>(column));
    return sum;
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

// The weight's gradient while token blocks are added to it. A 16-bit gradient's own buffer holds
// the top 16 bits of each float32 sum, and `low_bytes` the next 8, in any order within a row's runs
// of `kRunColumns`. The last byte is read as a copy of the third, which makes up for truncating.
struct RunningSums {
  static constexpr int kRunColumns = 32;

  uint8_t* low_bytes = nullptr;   // [row, column]
  const float* factor = nullptr;  // The result gains the sums times this. Null if there are none.
  bool continue_after = false;    // The result then goes to them.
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
  RunningSums running{};  // Only with `out`
};

}  // namespace softfuse::vocab
