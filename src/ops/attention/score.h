// The score formula and its derivative. Every back end calls it in both passes, so a new option is
// written here alone.
#pragma once

#include "ops/attention/sequence.h"

namespace softfuse {

// The numbers that depend only on a sequence and a head. Kernels load them once for each tile.
enum HeadTerm : uint8_t { kSlope, kHeadTerms };

// Under `key_indices` a kernel counts keys along each query's list, so it is told what depends on
// where they really are. These are then the elements of the bias.
struct alignas(8) IndexedKeyTerms {
  float bias;
  float distance;
};

struct ScoreModifier {
  // Plain scores are the dot products times a positive number, which a kernel may fold into the
  // exponential. Masks and sinks leave them plain.
  SOFTFUSE_INLINE bool is_plain() const { return !bias && is_plain_but_for_bias(); }
  SOFTFUSE_INLINE bool is_plain_but_for_bias() const {
    return softcap == 0 && !slopes && scale > 1e-30F && scale < 1e30F;
  }
  // A kernel may then fold the cap into the exponential too.
  SOFTFUSE_INLINE bool ends_with_cap() const { return softcap > 0 && !slopes; }
  // Whether `apply` gives a derivative. Otherwise that is 1.
  SOFTFUSE_INLINE bool has_derivative() const { return softcap > 0; }

  SOFTFUSE_INLINE float head_term(int term, int sequence, int head) const {
    return term == kSlope && slopes ? slopes.load_float(sequence, head) : 0;
  }

  // The key under the bias's first column.
  SOFTFUSE_INLINE int first_biased_key(const Sequence& sequence) const {
    return bias_is_between_queries ? sequence.position(0) : 0;
  }

  // Turns a tile of dot products into scores, in place. Each option is one pass, so that the tests
  // on options stay out of the loops. The mask is left to the caller.
  //
  // A tile holds values that are floats or vectors of floats, and provides:
  //   update(f)                     value = f(value, row, column) for each value
  //   set_derivative(f)             d score / d (scale * dot) = f(value, row, column)
  //   tanh(scale, cap)              value = tanh(value * key scale * scale), for use under that cap
  //   folds_cap()                   whether the caller multiplies by the cap, as above
  //   key_scale(row)                it multiplies the dot products of an FP8 cache
  //   head_term(term, row)
  //   distance(row, column)         how far the key is from the query's position, as a float
  //   meets_bias()                  false only if no value has one
  //   kMayBePaged                   false only if the keys are never indexed
  //   bias()(row, column, load)     load(address) of that element of the bias; 0 outside it
  template <bool kMayHaveBias = true>
  SOFTFUSE_INLINE void apply(auto& tile) const {
    if (softcap > 0) {
      tile.tanh(scale_over_softcap, softcap);
      tile.set_derivative([](auto tanh, int, int) { return 1.0F - tanh * tanh; });
      if (!tile.folds_cap())
        tile.update([cap = softcap](auto tanh, int, int) { return tanh * cap; });
    } else {
      tile.update([&](auto dot, int row, int) { return dot * (tile.key_scale(row) * scale); });
    }

    constexpr bool kMayBeIndexed = kMayHaveBias && std::remove_cvref_t<decltype(tile)>::kMayBePaged;
    if constexpr (kMayBeIndexed) {
      if (bias_has_distances) subtract_indexed_distances(tile);
    }
    if (slopes && !(kMayBeIndexed && bias_has_distances)) {
      tile.update([&](auto score, int row, int column) {
        return score - tile.head_term(kSlope, row) * tile.distance(row, column);
      });
    }

    if (kMayHaveBias && bias && tile.meets_bias()) add_bias(tile);
  }

  float scale = 1;
  float softcap = 0;  // 0 for none
  float scale_over_softcap = 0;
  View<2> slopes;  // [sequence, head]
  View<4> bias;    // [sequence, head, query, key]. A boolean one is a part of the mask.
  // A bias between queries starts at the first query's own key, and may end anywhere.
  bool bias_is_between_queries = false;
  bool bias_has_distances = false;  // Only beside slopes
  int bias_rows = INT32_MAX;
  int bias_columns = INT32_MAX;

 private:
  SOFTFUSE_INLINE void subtract_indexed_distances(auto& tile) const {
    const auto terms = tile.bias();
    const auto load = [](const std::byte* own) { return load_from<IndexedKeyTerms>(own).distance; };
    tile.update([&](auto score, int row, int column) {
      return score - tile.head_term(kSlope, row) * terms(row, column, load);
    });
  }

  SOFTFUSE_INLINE void add_bias(auto& tile) const {
    const auto terms = tile.bias();

    with_float_type(bias.dtype, [&](auto type) {
      const auto load = [](const std::byte* term) { return load_as_float<decltype(type)>(term); };
      tile.update(
          [&](auto score, int row, int column) { return score + terms(row, column, load); });
    });
  }
};

// The answers of a tile that has nothing to say.
struct ScoreTileDefaults {
  static constexpr bool kMayBePaged = false;

  SOFTFUSE_INLINE static void set_derivative(auto /*derivative*/) {}
  SOFTFUSE_INLINE static bool folds_cap() { return false; }
  SOFTFUSE_INLINE static float key_scale(int /*row*/) { return 1; }
  SOFTFUSE_INLINE static bool meets_bias() { return true; }
};

}  // namespace softfuse
