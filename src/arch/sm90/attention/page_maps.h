// How Hopper's kernels read a cache: through TMA, or row by row.
#pragma once

#include <algorithm>
#include <string>

#include "arch/sm90/attention/params.h"

namespace softfuse::sm90 {

template <int kRank>
bool is_same_view(const View<kRank>& a, const View<kRank>& b) {
  return a.data == b.data && a.dtype == b.dtype &&
         std::ranges::equal(a.stride_bytes, b.stride_bytes);
}

inline bool has_values_in_keys(const AttentionProblem& problem) {
  return is_same_view(problem.k, problem.v) && problem.dim_v <= problem.dim;
}

class PageMaps {
 public:
  // The kernel's boxes have `least_box_keys` keys, or a whole span.
  PageMaps(const AttentionProblem& problem, int least_box_keys, bool are_vectorized);

  bool reads_elements() const { return problem_.pages && !take_boxes() && !are_vectorized_; }
  std::string describe() const;

  // With the columns of a box of keys, and of one of values.
  void add_to(ForwardParams& params, int key_columns, int value_columns, bool is_swizzled) const;
  // For rows with scales, which land in a `tile::ScaledTile` of this many columns.
  void map_words(ForwardParams& params, int columns) const;

 private:
  bool take_boxes() const;
  bool is_addressable(const View<4>& cache, int columns) const;

  const AttentionProblem& problem_;
  int least_box_keys_;
  bool are_vectorized_;
};

}  // namespace softfuse::sm90
