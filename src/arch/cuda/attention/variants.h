// What a GPU kernel of attention knows when it is compiled.
//
// Each family's folder has a table, `kVariants` in its variants.h. The plan, the kernels, the build
// and the tests all read it. A row is one line, which starts with `Variant{` and ends with its
// `LocalBytes`.
#pragma once

#include "base/arithmetic.h"
#include "ops/attention/kv_source.h"

namespace softfuse::cuda {

// Each of these, and each KV source, has kernels of its own, so that a call pays in neither
// instructions nor registers for what it does not use.
enum class Scores : uint8_t { kPlain, kModified, kBiased };

inline Scores scores_of(const ScoreModifier& modifier) {
  if (modifier.is_plain()) return Scores::kPlain;
  return modifier.bias ? Scores::kBiased : Scores::kModified;
}

inline constexpr int kNone = -1;

// For each kind of scores, the local memory that a thread may take, which is mostly spilled
// registers; or `kNone` where that kernel is not built. A developer's build fails beyond it.
struct LocalBytes {
  // Each kind serves those before it too.
  constexpr Scores leanest_for(Scores needed) const {
    auto kind = static_cast<int>(needed);
    while (of[kind] == kNone) ++kind;
    return static_cast<Scores>(kind);
  }

  int of[3];
};

// Calls `launch.template operator()<kIndex, kScores>()` for that row and its leanest kernel.
template <const auto& kVariants, size_t kIndex = 0>
void with_variant(size_t index, Scores needed, auto launch) {
  if constexpr (kIndex < kVariants.size()) {
    if (index != kIndex) return with_variant<kVariants, kIndex + 1>(index, needed, launch);
    constexpr LocalBytes kBuilt = kVariants[kIndex].local_bytes;
    if (needed == Scores::kPlain)
      return launch.template operator()<kIndex, kBuilt.leanest_for(Scores::kPlain)>();
    if (needed == Scores::kModified)
      return launch.template operator()<kIndex, kBuilt.leanest_for(Scores::kModified)>();
    launch.template operator()<kIndex, Scores::kBiased>();
  }
}

// Of a kernel's name.
inline const char* suffix(Scores scores) {
  return std::array{"_plain", "_modified", "_biased"}[static_cast<int>(scores)];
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
