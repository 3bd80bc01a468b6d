// Log-probabilities of several ids for each token. The id with the largest logit becomes the
// token's target, so a likely id has the GEMM's own logit and keeps its digits. The others' logits
// are single dot products.
#pragma once

#include "ops/vocab/aux_kernels/tokens.h"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// For each id of each position. Its logit waits where its log-probability will be.
struct ScoreIds {
  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const auto position = static_cast<int>(item / problem.id_count);
    const int64_t place = item % problem.id_count;
    const int64_t id = problem.ids[position].load_index(place);
    if (id < 0 || id >= problem.vocab_size) return;
    const float logit = OneLogit::at(team, problem, position, static_cast<int>(id));
    if (team.lane() == 0) logits[position].element<float>(place) = logit;
  }

  Problem problem;
  Rows logits;
};

// For each position. One without ids gets kNone, and one with a bad id gets a bad target.
struct ChooseTargets {
  struct Candidate {
    // On a tie the lower id wins, so the order of the ids does not matter.
    SOFTFUSE_INLINE bool beats(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && id < other.id);
    }

    float logit;
    int id;
  };

  SOFTFUSE_INLINE void run(auto team, int position) const {
    Candidate best{-kInfinity, INT_MAX};
    int bad = 0;
    for_each_in(team, {0, problem.id_count}, [&](int place) {
      const int64_t id = problem.ids[position].load_index(place);
      bad += id >= problem.vocab_size ? 1 : 0;
      if (id < 0 || id >= problem.vocab_size) return;
      const float logit = problem.id_count > 1 ? logits[position].element<float>(place) : 0;
      const Candidate own{fmaxf(logit, -kInfinity), static_cast<int>(id)};  // NaN would never win.
      if (own.beats(best)) best = own;
    });
    const float largest = max_over(team, best.logit);
    const int id = team.least(best.logit == largest ? best.id : INT_MAX);
    const bool has_bad_id = sum_over(team, bad) > 0;
    if (team.lane() != 0) return;
    targets[position] = id == INT_MAX ? kNone : id;
    if (has_bad_id) targets[position] = problem.vocab_size;
  }

  Problem problem;
  Rows logits;
  int* targets;
};

// For each position.
struct WriteLogProbs {
  SOFTFUSE_INLINE void run(auto team, int position) const {
    const int index = saved.token_at[position];
    const Token token = index == kNone ? Token{} : saved.tokens[index];
    const double log_sum = token.log_sum();
    for_each_in(team, {0, problem.id_count}, [&](int place) {
      const int64_t id = problem.ids[position].load_index(place);
      auto& result = log_probs[position].element<float>(place);
      if (id < 0) {
        result = 0;
        return;
      }
      // A dot product may round otherwise than the GEMM, but no id may pass the target.
      const bool is_own = id != token.vocab_id && token.vocab_id != kNone;
      const double logit = is_own ? fminf(result, token.target_logit) : token.target_logit;
      result = static_cast<float>((logit - token.top) - log_sum);
    });
  }

  Problem problem;
  Saved saved;
  Rows log_probs;
};

// For each token.
struct SumIdGradients {
  SOFTFUSE_INLINE void run(auto team, int index) const {
    if (index >= saved.totals->tokens) return;
    const Token& token = saved.tokens[index];
    IdGradients sum{};
    for_each_in(team, {0, problem.id_count}, [&](int place) {
      const int64_t id = problem.ids[token.position].load_index(place);
      if (id < 0) return;
      const double gradient = upstream[token.position].load_float(place);
      (id == token.vocab_id ? sum.of_target : sum.of_others) += gradient;
      if (id != token.vocab_id) sum.others_size += fabs(gradient);
    });
    sum = {sum_over(team, sum.of_target), sum_over(team, sum.of_others),
           sum_over(team, sum.others_size)};
    if (team.lane() == 0) sums[token.position] = sum;
  }

  Problem problem;
  Saved saved;
  Rows upstream;
  IdGradients* sums;
};

// One of a token's ids that lies in a chunk.
struct ListedId {
  int column;  // In the chunk, or kNone once a repeat of the id has taken its gradient
  float log_prob;
  float gradient;
};

// For each row of a chunk: writes the whole gradients of its ids' logits, but for the target's.
struct FixUpIds {
  SOFTFUSE_INLINE void run(auto team, int row) const {
    if (row >= chunk.tokens.value()) return;
    const Token& token = saved.tokens[chunk.tokens.first + row];
    if (token.vocab_id == kNone) return;
    ListedId* const list = lists + int64_t{row} * problem.id_count;
    const int count = make_list(team, token, list);
    if (count == 0) return;
    team.sync();
    if (team.lane() == 0) join_repeats(row, list, count);
    team.sync();

    const RowGradient own = row_gradients[row];
    const double lse = token.lse();
    // It underflows for a row whose gradient is nothing beside the others'.
    const double divisor = static_cast<double>(control->unit) * row_factors[row];
    for_each_in(team, {0, count}, [&](int index) {
      const ListedId id = list[index];
      if (id.column == kNone) return;
      const double logit = lse + id.log_prob;
      const double gap = (lse - own.reference) + id.log_prob;
      const double entry =
          (own.factor + own.gap_factor * max<double>(gap, kMinExponent)) * exp(gap) +
          (divisor == 0 ? 0 : id.gradient / divisor);
      const float slope =
          problem.rule.softcap > 0 ? problem.rule.slope(static_cast<float>(logit)) : 1;
      logits.store(row, id.column, {{static_cast<float>(entry) * slope}}, 1);
    });
  }

  // Ids without a gradient of their own are right already.
  SOFTFUSE_INLINE int make_list(auto team, const Token& token, ListedId* list) const {
    int count = 0;
    for (int first = 0; first < problem.id_count; first += team.kLanes) {
      const int place = first + team.lane();
      const int64_t id =
          place < problem.id_count ? problem.ids[token.position].load_index(place) : kNone;
      const bool is_here =
          chunk.columns.begin <= id && id < chunk.columns.end && id != token.vocab_id;
      const float gradient = is_here ? upstream[token.position].load_float(place) : 0;
      const int index = count + team.rank(gradient != 0);
      count += team.count(gradient != 0);
      if (gradient == 0) continue;
      list[index] = {static_cast<int>(id) - chunk.columns.begin,
                     log_probs[token.position].load_float(place), gradient};
    }
    return count;
  }

  // The logit's entry is about to be replaced, so until then it names the id's last repeat. One
  // lane adds, so the order of the additions is fixed.
  SOFTFUSE_INLINE void join_repeats(int row, ListedId* list, int count) const {
    for (int index = 0; index < count; ++index) {
      const auto name = static_cast<uint16_t>(index);
      memcpy(logits.at(row, list[index].column), &name, sizeof(name));
    }
    for (int index = 0; index < count; ++index) {
      uint16_t last = 0;
      memcpy(&last, logits.at(row, list[index].column), sizeof(last));
      if (last == index) continue;
      list[last].gradient += list[index].gradient;
      list[index].column = kNone;
    }
  }

  Problem problem;
  Saved saved;
  Rows upstream;
  Rows log_probs;
  const Control* control;
  Chunk chunk;
  const RowGradient* row_gradients;
  const float* row_factors;
  ListedId* lists;
  Matrix logits;
};

}  // namespace softfuse::vocab
