// With a filter, words are multiplied in falling order of the logit of the mean hidden state. The
// unlikely ones then share squares, which can be left out.
#pragma once

#include "loss/records.h"
#include "loss/steps/tokens.h"

namespace softfuse::loss {

// A back end sorts `words` by falling `keys` into `order`, and keeps equal ones as they were.
struct Sorting {
  int count;
  float* keys;
  int* words;
  int* order;
  float* spare_keys;
  std::byte* scratch;
  size_t scratch_bytes;
};

// For each word.
struct RateWords {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int word) const {
    const auto tokens = static_cast<float>(greater(totals->tokens, 1));
    const float logit =
        OneLogit::of(problem, dot<Team>(hidden_total, problem.weight[word]) / tokens, word);
    if (Team::lane() != 0) return;
    sorting.keys[word] = fminf(logit, kInfinity);  // NaN would have no place.
    sorting.words[word] = word;
  }

  Problem problem;
  const Totals* totals;
  Row hidden_total;
  Sorting sorting;
};

// For each column.
struct InvertOrder {
  static constexpr bool kIsTeamwork = false;

  template <class Team>
  SOFTFUSE_INLINE void run(int column) const {
    column_of[order[column]] = column;
  }

  const int* order;
  int* column_of;
};

}  // namespace softfuse::loss
