// Where a call's keys and values come from. Each GPU adds to these types how it loads them.
#pragma once

#include "ops/attention/problem.h"

namespace softfuse {

// `find` gives a key's place along the first two axes of k and v.
struct TensorKv {
  static constexpr bool kIsPaged = false;
  static constexpr bool kHasScales = false;

  SOFTFUSE_INLINE static KeyPlace find(const AttentionProblem& problem, const Sequence& sequence,
                                       int key) {
    return {problem.batch.outer_index(sequence), sequence.keys.begin + key};
  }
};

struct PagedKv {
  static constexpr bool kIsPaged = true;
  static constexpr bool kHasScales = false;

  SOFTFUSE_INLINE static KeyPlace find(const AttentionProblem& problem, const Sequence& sequence,
                                       int key) {
    return problem.pages.find(sequence.index, key);
  }
};

// Their names in a table of kernels.
enum class Source : uint8_t { kTensor, kPages, kFp8Pages, kScaledPages };

inline Source source_of(const AttentionProblem& problem) {
  if (!problem.pages) return Source::kTensor;
  if (problem.scaled_keys.scales) return Source::kScaledPages;
  return is_float8(problem.k.dtype) ? Source::kFp8Pages : Source::kPages;
}

}  // namespace softfuse
