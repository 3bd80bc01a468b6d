// What a GPU kernel of attention knows when it is compiled.
//
// Each family's folder has a table, `kVariants` in its variants.h. The plan, the kernels, the build
// and the tests all read it. A row is one line, which starts with `Variant{` and ends with its
// `LocalBytes`.
#pragma once

#include <utility>

#include "base/arithmetic.h"
#include "ops/attention/kv_source.h"

namespace softfuse::cuda {

// Each of these, and each KV source, has kernels of its own, so that a call pays in neither
// instructions nor registers for what it does not use.
enum class Scores : uint8_t {
  kPlain,           // Under a band
  kMasked,          // Plain ones under any mask, and dropout
  kModified,        // Under a band, with any modifier but a bias
  kMaskedModified,  // The same under any mask
  kBiased,          // As `kMasked`, and a bias that comes through a pipeline
  kGeneral,         // Everything. A bias is read an element at a time.
};

constexpr bool has_lists(Scores scores) {
  return scores != Scores::kPlain && scores != Scores::kModified;
}
constexpr bool are_modified_without_bias(Scores scores) {
  return scores == Scores::kModified || scores == Scores::kMaskedModified;
}
constexpr bool has_dropout(Scores scores) {
  return has_lists(scores) && !are_modified_without_bias(scores);
}
constexpr bool has_modifier(Scores scores) {
  return are_modified_without_bias(scores) || scores == Scores::kGeneral;
}
// The scale then goes into the exponential.
constexpr bool are_dot_products(Scores scores) { return scores <= Scores::kMasked; }

// The leanest kind for a problem. A family that has `kBiased` adds its own conditions.
inline Scores scores_of(const AttentionProblem& problem) {
  const ScoreModifier& modifier = problem.modifier;
  if (modifier.bias) return Scores::kGeneral;
  if (problem.dropout) return modifier.is_plain() ? Scores::kMasked : Scores::kGeneral;
  if (problem.mask.needs_lists())
    return modifier.is_plain() ? Scores::kMasked : Scores::kMaskedModified;
  return modifier.is_plain() ? Scores::kPlain : Scores::kModified;
}

inline constexpr int kNone = -1;

// For each kind of scores, the local memory that a thread may take, which is mostly spilled
// registers; or `kNone` where that kernel is not built. A developer's build fails beyond it.
struct LocalBytes {
  constexpr Scores leanest_for(Scores needed) const {
    return of[static_cast<int>(needed)] == kNone ? Scores::kGeneral : needed;
  }
  // A row that has no general kernel leaves the kinds that it lacks to a later row.
  constexpr bool serves(Scores needed) const {
    return of[static_cast<int>(leanest_for(needed))] != kNone;
  }

  int of[6];
};

// Calls `launch.template operator()<kIndex, kScores>()` for that row and its leanest kernel.
template <const auto& kVariants, size_t kIndex = 0, class Launcher>
void with_variant(size_t index, Scores needed, Launcher launch) {
  if constexpr (kIndex < kVariants.size()) {
    if (index != kIndex) return with_variant<kVariants, kIndex + 1>(index, needed, launch);
    static constexpr LocalBytes kBuilt = kVariants[kIndex].local_bytes;
    const auto launch_if_needed = [&]<Scores kScores> {
      if constexpr (kBuilt.serves(kScores)) {
        if (needed == kScores) launch.template operator()<kIndex, kBuilt.leanest_for(kScores)>();
      }
    };
    [&]<int... kKinds>(std::integer_sequence<int, kKinds...>) {
      (launch_if_needed.template operator()<Scores{kKinds}>(), ...);
    }
    (std::make_integer_sequence<int, std::size(kBuilt.of)>());
  }
}

// Of a kernel's name.
inline const char* suffix(Scores scores) {
  return std::array{
      "_plain", "_masked", "_modified", "_masked_modified", "_biased", "_general"}[static_cast<int>(
      scores)];
}

inline Arithmetic arithmetic_of(const AttentionProblem& problem) {
  if (problem.q.dtype == DType::kBFloat16) return Arithmetic::kBFloat16;
  if (problem.q.dtype == DType::kFloat16) return Arithmetic::kFloat16;
  return problem.allows_tf32 ? Arithmetic::kTf32 : Arithmetic::kFp32;
}

// Tensor cores truncate as they add, which costs a sum of n terms of one sign n * 2^-27 of its
// value. So no sum stays in them for more keys than this: the accumulator is flushed, and the next
// sum is added to it.
inline constexpr int kMaxSummedKeys = 16384;
// The same for the backward pass, whose results are rounded no finer.
inline constexpr int kMaxSummedGradients = 1 << 15;

}  // namespace softfuse::cuda
