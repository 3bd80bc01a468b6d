// The score formula, from a dot product to the argument of the softmax. Every back end calls it.
#pragma once

#include <cstddef>

#include "base/element.h"
#include "base/portable.h"
#include "base/view.h"
#include "ops/attention/mask.h"
#include "ops/attention/sequence.h"

namespace softfuse {

struct ScoreRule {
  // Plain scores are the dot products times a positive number, which a kernel may fold into the
  // exponential. Masks and sinks leave them plain.
  SOFTFUSE_INLINE bool is_plain() const {
    return softcap == 0 && !slopes && !bias && scale > 1e-30F && scale < 1e30F;
  }

  // The key under the bias's first column.
  SOFTFUSE_INLINE int first_biased_key(const Sequence& sequence) const {
    return bias_is_between_queries ? sequence.position(0) : 0;
  }

  float scale = 1;
  float softcap = 0;  // 0 for none
  float scale_over_softcap = 0;
  Band band;
  View<2> slopes;  // [sequence, head]
  View<4> bias;    // [sequence, head, query, key]
  View<1> sinks;   // [head]

  // A bias between queries starts at the first query's own key, and may end anywhere.
  bool bias_is_between_queries = false;
  int bias_rows = INT32_MAX;
  int bias_columns = INT32_MAX;
};

// Turns a tile of dot products into scores, in place. The band is left to the caller, who knows
// which tiles it cuts. Each option is one pass, so that the tests on options stay out of the loops.
//
// A tile holds values that are floats or vectors of floats, and provides:
//   update(f)                           value = f(value, row, column) for each value
//   cap(scale, limit)                   value = limit * tanh(value * key scale * scale)
//   abs(value)
//   key_scale(row), slope(row)          the first multiplies the dot products
//   distance(row, column)               query position minus key, as a float
//   meets_bias()                        false only if no value has one
//   bias()(row, column, load)           load(address) of that element of the bias; 0 outside it
template <bool kMayHaveBias = true, class Tile>
SOFTFUSE_INLINE void apply_score_rule(const ScoreRule& rule, Tile& tile) {
  if (rule.softcap > 0) {
    tile.cap(rule.scale_over_softcap, rule.softcap);
  } else {
    tile.update([&](auto dot, int row, int) { return dot * (tile.key_scale(row) * rule.scale); });
  }

  if (rule.slopes) {
    tile.update([&](auto score, int row, int column) {
      return score - tile.slope(row) * tile.abs(tile.distance(row, column));
    });
  }

  if (!kMayHaveBias || !rule.bias || !tile.meets_bias()) return;
  const auto bias = tile.bias();
  if (rule.bias.dtype == DType::kBool) {
    const auto load = [](const std::byte* flag) { return *flag == std::byte{0} ? 0.0F : 1.0F; };
    tile.update([&](auto score, int row, int column) {
      return bias(row, column, load) != 0 ? score : -kInfinity;
    });
  } else {
    with_float_type(rule.bias.dtype, [&](auto type) {
      const auto load = [](const std::byte* term) { return load_as_float<decltype(type)>(term); };
      tile.update([&](auto score, int row, int column) { return score + bias(row, column, load); });
    });
  }
}

}  // namespace softfuse
