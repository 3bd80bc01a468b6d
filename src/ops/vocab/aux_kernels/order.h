// With a filter, vocabulary ids are multiplied in falling order of the logit of the mean hidden
// state, and tokens in that of their target's logit. Unlikely ids then share tiles, which can be
// left out, and so do the tokens that are sure of themselves, for which most ids are unlikely.
#pragma once

#include "ops/vocab/aux_kernels/tokens.h"

namespace softfuse::vocab {

// A back end sorts `items` by falling `keys` into `order`, and keeps equal ones as they were.
struct Sorting {
  SOFTFUSE_INLINE void rate(int item, float key) const {
    keys[item] = fminf(key, kInfinity);  // NaN would have no place.
    items[item] = item;
  }

  int count;
  float* keys;
  int* items;
  int* order;
  float* spare_keys;
  std::byte* scratch;
  size_t scratch_bytes;
};

// For each vocabulary id.
struct RateVocab {
  SOFTFUSE_INLINE void run(auto team, int vocab_id) const {
    const auto tokens = static_cast<float>(max(totals->tokens, 1));
    const float logit =
        OneLogit::of(problem, dot(team, hidden_total, problem.weight[vocab_id]) / tokens, vocab_id);
    if (team.lane() == 0) sorting.rate(vocab_id, logit);
  }

  Problem problem;
  const Totals* totals;
  Row hidden_total;
  Sorting sorting;
};

// For each position.
struct RatePositions {
  SOFTFUSE_INLINE void run(auto team, int position) const {
    const Target target(problem, position);
    const float logit =
        OneLogit::at(team, problem, position, target.is_ignored ? kNone : target.vocab_id);
    if (team.lane() == 0) sorting.rate(position, logit);
  }

  Problem problem;
  Sorting sorting;
};

// For each column.
struct InvertOrder {
  SOFTFUSE_INLINE void run(int column) const { column_of[order[column]] = column; }

  const int* order;
  int* column_of;
};

}  // namespace softfuse::vocab
