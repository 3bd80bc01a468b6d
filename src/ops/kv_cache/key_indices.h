// Top-k sparse attention, as a batch of decodes: each query becomes a sequence whose keys are those
// that it names and keeps, on pages of one key. So every paged kernel serves it, reads those keys
// alone, and needs no mask. This auxiliary kernel makes that batch's index tensors.
#pragma once

#include "ops/attention/offset_faults.h"
#include "ops/attention/problem.h"

namespace softfuse {

struct ResolveKeyIndices {
  // Each is a launch. A query's list is cut into runs, so that many warps can share it.
  enum class Step : uint8_t { kFindSequences, kCountKeys, kPlaceKeys };

  ResolveKeyIndices(const AttentionProblem& checked, const View<2>& key_indices, int width)
      : problem(checked), indices(key_indices), entries(width) {}

  int64_t items() const { return step == Step::kFindSequences ? 1 : int64_t{tokens} * runs; }

  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    if (step == Step::kFindSequences) return find_sequences(team);
    const auto token = static_cast<int>(item / runs);
    const auto own_run = static_cast<int>(item % runs);
    const Sequence sequence = sequence_with(token);
    int kept = 0;
    if (step == Step::kCountKeys) {
      for_each_key(team, sequence, token, own_run, [&](int key) { kept += team.count(key >= 0); });
      if (team.lane() == 0) run_counts[item] = kept;
      return;
    }

    for_each_in(team, {0, own_run}, [&](int before) { kept += run_counts[item - 1 - before]; });
    kept = sum_over(team, kept);
    for_each_key(team, sequence, token, own_run, [&](int key) {
      const int64_t entry = int64_t{token} * entries + kept + team.rank(key >= 0);
      if (key >= 0) place_key(sequence, token - sequence.queries.begin, key, entry);
      kept += team.count(key >= 0);
    });
    if (own_run == runs - 1) close_list(team, sequence, token, kept);
  }

  SOFTFUSE_INLINE bool needs_terms() const {
    return entries > 0 && (problem.modifier.bias || problem.modifier.slopes);
  }
  SOFTFUSE_INLINE bool has_slopes_by_sequence() const {
    return problem.modifier.slopes.stride_bytes[0] != 0;
  }

  AttentionProblem problem;  // The caller's
  View<2> indices;           // [token, entry]
  int entries;
  int tokens = problem.batch.queries.tokens;
  // A run sums the counts of those before it, so they must be few.
  int runs = clamp(ceil_div(entries, 128), 1, 128);
  int run_entries = ceil_div(entries, runs);
  Step step{};

  // In the workspace.
  Sequence* sequences = nullptr;  // Those that have rows of q, in order
  int* sequence_count = nullptr;
  int* run_counts = nullptr;  // [token, run]
  int* query_offsets = nullptr;
  int* lengths = nullptr;
  KeyPlace* places = nullptr;  // [token, entry], and so are the terms
  IndexedKeyTerms* terms = nullptr;
  float* slopes = nullptr;  // [token, head]

 private:
  SOFTFUSE_INLINE void find_sequences(auto team) const {
    const Batch& batch = problem.batch;
    const Range all{0, batch.size() + 1};
    OffsetFaults faults{};
    for_each_in(team, all, [&](int i) { faults.has_suspects |= looks_wrong(batch, i) ? 1 : 0; });
    faults.has_suspects = team.greatest(faults.has_suspects);
    if (faults.has_suspects != 0) [[unlikely]] {
      int lost = 0;
      for_each_in(team, all, [&](int i) { lost = max(lost, count_lost_after(batch, i)); });
      faults.lost_offsets = team.greatest(lost);
    }

    int count = 0;
    for (int64_t first = 0; first < all.end; first += team.kLanes) {
      const int64_t index = first + team.lane();
      const Sequence own =
          index < all.end ? sequence_of(batch, static_cast<int>(index), faults) : Sequence{};
      const bool has_rows = !own.queries.is_empty();
      const int place = count + team.rank(has_rows);
      if (has_rows) sequences[place] = own;
      count += team.count(has_rows);
    }
    if (team.lane() != 0) return;
    *sequence_count = count;
    query_offsets[0] = 0;
  }

  SOFTFUSE_INLINE Sequence sequence_with(int token) const {
    Range left{0, *sequence_count};
    while (left.size() > 1) {
      const int middle = left.begin + left.size() / 2;
      (sequences[middle].queries.begin <= token ? left.begin : left.end) = middle;
    }
    return sequences[left.begin];
  }

  // All lanes call `visit` together, each with a key that the query keeps, or with -1.
  SOFTFUSE_INLINE void for_each_key(auto team, const Sequence& sequence, int token, int own_run,
                                    auto visit) const {
    const int query = token - sequence.queries.begin;
    const int64_t begin = int64_t{own_run} * run_entries;
    const auto end = min<int64_t>(begin + run_entries, entries);
    const Range in_band = problem.mask.band.row(sequence, query);
    const KeySpans& spans = problem.mask.spans;
    for (int64_t first = begin; first < end; first += team.kLanes) {
      const int64_t entry = first + team.lane();
      const int64_t index = entry < end ? indices.load_index(token, entry) : -1;
      const int key = in_band.begin <= index && index < in_band.end ? static_cast<int>(index) : -1;
      bool is_in_span = spans.count == 0;
      for (int span = 0; span < spans.count; ++span)
        is_in_span |= spans.of(sequence, query, span).contains(key);
      visit(is_in_span ? key : -1);
    }
  }

  SOFTFUSE_INLINE void place_key(const Sequence& sequence, int query, int key,
                                 int64_t entry) const {
    places[entry] = problem.pages.find(sequence.index, key);
    if (!needs_terms()) return;
    const ScoreModifier& modifier = problem.modifier;
    const int64_t column = int64_t{key} - modifier.first_biased_key(sequence);
    const bool has_bias = modifier.bias && query < modifier.bias_rows && 0 <= column &&
                          column < modifier.bias_columns;
    terms[entry] = {has_bias ? modifier.bias.load_float(sequence.index, 0, query, column) : 0,
                    fabsf(static_cast<float>(int64_t{sequence.position(query)} - key))};
  }

  // Padding stays padding, and the queries of an invalid sequence get an invalid length.
  SOFTFUSE_INLINE void close_list(auto team, const Sequence& sequence, int token, int kept) const {
    for_each_in(team, {0, has_slopes_by_sequence() ? problem.heads : 0}, [&](int head) {
      slopes[int64_t{token} * problem.heads + head] =
          problem.modifier.slopes.load_float(sequence.index, head);
    });
    if (team.lane() != 0) return;
    query_offsets[token + 1] =
        sequence.kind == Sequence::Kind::kPadding ? sequence.queries.begin : token + 1;
    lengths[token] = sequence.kind == Sequence::Kind::kInvalid ? -1 : kept;
  }
};

}  // namespace softfuse
