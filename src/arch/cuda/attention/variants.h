// What a GPU kernel of attention knows when it is compiled.
#pragma once

#include <array>
#include <cstdint>

#include "base/arithmetic.h"
#include "ops/attention/problem.h"

namespace softfuse::cuda {

// Each of these has kernels of its own, so that a call pays in neither instructions nor registers
// for what it does not use.
enum class Source : uint8_t { kTensor, kPages, kFp8Pages };
enum class Scores : uint8_t { kPlain, kModified, kBiased };

inline Source source_of(const AttentionProblem& problem) {
  if (!problem.pages) return Source::kTensor;
  return is_float8(problem.k.dtype) ? Source::kFp8Pages : Source::kPages;
}

inline Scores scores_of(const ScoreModifier& modifier) {
  if (modifier.is_plain()) return Scores::kPlain;
  return modifier.bias ? Scores::kBiased : Scores::kModified;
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
// value. So no sum stays in them for more keys than this: it is set aside, and the next added to
// it.
inline constexpr int kMaxSummedKeys = 16384;
// The same for the backward pass, whose results are rounded no finer.
inline constexpr int kMaxSummedGradients = 1 << 15;

}  // namespace softfuse::cuda
