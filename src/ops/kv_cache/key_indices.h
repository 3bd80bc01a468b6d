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
    const Sequence sequence = sequence_with(team, token);
    int kept = 0;
    if (step == Step::kCountKeys) {
      for_each_turn(team, sequence, token, own_run, [&](const Keys& keys) {
        for (const int key : keys) kept += team.count(key >= 0);
      });
      if (team.lane() == 0) run_counts[item] = kept;
      return;
    }

    for_each_in(team, {0, own_run}, [&](int before) { kept += run_counts[item - 1 - before]; });
    kept = sum_over(team, kept);
    for_each_turn(team, sequence, token, own_run, [&](const Keys& keys) {
      KeyPlace found[kTurnKeys];
      find_places(sequence, keys, found);
      SOFTFUSE_UNROLL
      for (int i = 0; i < kTurnKeys; ++i) {
        const int64_t entry = int64_t{token} * entries + kept + team.rank(keys[i] >= 0);
        kept += team.count(keys[i] >= 0);
        if (keys[i] < 0) continue;
        places[entry] = found[i];
        if (needs_terms())
          terms[entry] = terms_of(sequence, token - sequence.queries.begin, keys[i]);
      }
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
  // A run sums the counts of those before it, so they must be few. Many tokens fill a GPU with one
  // each, and then nothing is counted.
  int runs = clamp(min(ceil_div(entries, 128), 4096 / max(tokens, 1)), 1, 128);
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
  // A lane has this many at a time, whose loads wait together.
  static constexpr int kTurnKeys = 4;
  using Keys = int[kTurnKeys];

  SOFTFUSE_INLINE void find_sequences(auto team) const {
    const Batch& batch = problem.batch;
    const Range all{0, batch.size() + 1};
    const OffsetFaults faults = find_faults(team, batch);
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

  // Each lane tries a place, which is a bisection for a team of one.
  SOFTFUSE_INLINE Sequence sequence_with(auto team, int token) const {
    Range left{0, *sequence_count};
    while (left.size() > 1) {
      const int stride = ceil_div(left.size(), team.kLanes + 1);
      const int64_t own = left.begin + int64_t{stride} * (team.lane() + 1);
      left.begin += stride * team.count(own < left.end && sequences[own].queries.begin <= token);
      left.end = left.begin + min(stride, left.size());
    }
    return sequences[left.begin];
  }

  // All lanes call `visit` together, each with keys that the query keeps, or with -1 in their
  // place.
  SOFTFUSE_INLINE void for_each_turn(auto team, const Sequence& sequence, int token, int own_run,
                                     auto visit) const {
    const int query = token - sequence.queries.begin;
    const int64_t begin = int64_t{own_run} * run_entries;
    const auto end = min<int64_t>(begin + run_entries, entries);
    const Range in_band = problem.mask.band.row(sequence, query);
    const KeySpans& spans = problem.mask.spans;
    for (int64_t first = begin; first < end; first += kTurnKeys * team.kLanes) {
      const auto entry = [&](int i) { return first + i * team.kLanes + team.lane(); };
      int64_t named[kTurnKeys];
      const auto load = [&]<class Index>(Index) {
        for (int i = 0; i < kTurnKeys; ++i)
          named[i] = indices.load<Index>(token, min(entry(i), end - 1));
      };
      indices.dtype == DType::kInt32 ? load(int32_t{}) : load(int64_t{});

      Keys keys;
      SOFTFUSE_UNROLL
      for (int i = 0; i < kTurnKeys; ++i) {
        const bool is_in_band =
            entry(i) < end && in_band.begin <= named[i] && named[i] < in_band.end;
        const auto key = static_cast<int>(named[i]);
        bool is_in_span = spans.count == 0;
        for (int span = 0; span < spans.count; ++span)
          is_in_span |= spans.of(sequence, query, span).contains(key);
        keys[i] = is_in_band && is_in_span ? key : -1;
      }
      visit(keys);
    }
  }

  // The greatest key stands in for those that are -1, since branches would part the loads.
  SOFTFUSE_INLINE void find_places(const Sequence& sequence, const Keys& keys,
                                   KeyPlace (&found)[kTurnKeys]) const {
    int any = -1;
    for (const int key : keys) any = max(any, key);
    if (any < 0) return;
    for (int i = 0; i < kTurnKeys; ++i)
      found[i] = problem.pages.find(sequence.index, keys[i] >= 0 ? keys[i] : any);
  }

  SOFTFUSE_INLINE IndexedKeyTerms terms_of(const Sequence& sequence, int query, int key) const {
    const ScoreModifier& modifier = problem.modifier;
    const int64_t column = int64_t{key} - modifier.first_biased_key(sequence);
    const bool has_bias = modifier.bias && query < modifier.bias_rows && 0 <= column &&
                          column < modifier.bias_columns;
    return {has_bias ? modifier.bias.load_float(sequence.index, 0, query, column) : 0,
            fabsf(static_cast<float>(int64_t{sequence.position(query)} - key))};
  }

  // Padding stays padding, and the queries of an invalid sequence get an invalid length.
  SOFTFUSE_INLINE void close_list(auto team, const Sequence& sequence, int token, int kept) const {
    for_each_in(team, {0, has_slopes_by_sequence() ? problem.heads : 0}, [&](int head) {
      slopes[int64_t{token} * problem.heads + head] =
          problem.modifier.slopes.load_float(sequence.index, head);
    });
    // A kernel reads the terms of a whole block, and masks those past the end afterwards.
    for_each_in(team, {kept, needs_terms() ? entries : kept},
                [&](int entry) { terms[int64_t{token} * entries + entry] = {}; });
    if (team.lane() != 0) return;
    query_offsets[token + 1] =
        sequence.kind == Sequence::Kind::kPadding ? sequence.queries.begin : token + 1;
    lengths[token] = sequence.kind == Sequence::Kind::kInvalid ? -1 : kept;
  }
};

}  // namespace softfuse
