// A checked call of the backward pass, and what its kernels leave for each other.
#pragma once

#include "base/atomic.h"
#include "base/rows.h"
#include "ops/attention/backward/block_layout.h"
#include "ops/attention/backward/scaling.h"
#include "ops/attention/offset_faults.h"
#include "ops/attention/problem.h"
#include "ops/attention/results.h"

namespace softfuse::backward {

// It starts as zeros.
struct Control {
  OffsetFaults faults;
  uint8_t has_invalid_sequences;
  uint8_t has_invalid_queries;
  uint32_t largest_bias_term;  // The bits of a float
};

// What becomes of a term of the bias's gradient. Integers give the same sum in any order, but their
// scale has to be measured first.
enum class BiasTerms : uint8_t { kAddedAsDoubles, kMeasured, kAddedAsIntegers };

// What the spans of this many query blocks keep, in one range for each span. It starts as zeros.
struct SpanGroup {
  static constexpr int kQueryBlocks = 32;

  SOFTFUSE_INLINE void add(int span, Range keys) {
    if (keys.is_empty()) return;
    raise_atomically(of[span].begin, INT32_MAX - keys.begin);
    raise_atomically(of[span].end, keys.end);
  }

  SOFTFUSE_INLINE bool meets(Range keys) const {
    bool any = false;
    for (const Range span : of)
      any |= !intersect({INT32_MAX - span.begin, span.end}, keys).is_empty();
    return any;
  }

  Range of[kMaxSpans];  // Each begin counts down from the largest int.
};

struct Gradients {
  View<4> q;
  View<4> k;
  View<4> v;
  View<1> sinks;
  View<4> bias;
};

// dS = P x (dP - delta), where dP = dO . v. The lse is that of `SplitLse`.
struct RowStats {
  float lse;
  float delta;
};

struct CommonParams {
  // The result's index counts within the batch. An invalid sequence has no tokens here.
  SOFTFUSE_INLINE Sequence sequence(int in_chunk) const {
    const int index = chunk.first + in_chunk;
    if (!problem.batch.is_packed()) return problem.batch.dense_sequence(index);
    const Sequence listed = sequences[index];
    return listed.kind == Sequence::Kind::kValid ? listed : Sequence{index, {}, {}};
  }

  // The sequence, valid or not, or the padding. `side` is the chunk's, which must be the batch.
  SOFTFUSE_INLINE Sequence owner_of(const Offsets& side, int outer, int token) const {
    if (!problem.batch.is_packed()) return problem.batch.dense_sequence(outer);
    return sequences[sequence_of(side, token,
                                 [&](int index) { return static_cast<int>(side[index]); })];
  }

  SOFTFUSE_INLINE int query_block_rows() const { return query_blocks.rows.value(); }

  // The block's values of lse, then those of delta. A sequence's blocks count back from its end.
  SOFTFUSE_INLINE float* stats_of(int head, int query_block) const {
    return stats + (int64_t{head} * query_block_count + query_block) * 2 * query_block_rows();
  }
  SOFTFUSE_INLINE float* references_of(int head, int query_block) const {
    return references + (int64_t{head} * query_block_count + query_block) * query_block_rows();
  }

  // For these two, `from_end` is 0 for a sequence's last query.
  SOFTFUSE_INLINE RowStats row_stats(int head, int first_query_block, int from_end) const {
    const int place = query_blocks.place_of(from_end);
    const float* lse = stats_of(head, first_query_block + query_blocks.rows.quotient(place)) +
                       row_in_query_block(place);
    return {lse[0], lse[query_block_rows()]};
  }
  SOFTFUSE_INLINE float reference(int head, int first_query_block, int from_end) const {
    const int place = query_blocks.place_of(from_end);
    const int query_block = first_query_block + query_blocks.rows.quotient(place);
    return references_of(head, query_block)[row_in_query_block(place)];
  }
  SOFTFUSE_INLINE int row_in_query_block(int place) const {
    return query_block_rows() - 1 - query_blocks.rows.remainder(place);
  }

  // From here on, a sequence counts within the batch.
  SOFTFUSE_INLINE Magnitudes& magnitudes_of(int sequence, int kv_head) const {
    return magnitudes[int64_t{sequence} * problem.kv_heads + kv_head];
  }
  // These two turn the tiles' float32 accumulators into gradients.
  SOFTFUSE_INLINE float dq_and_dk_factor(int sequence, int kv_head) const {
    if (!scaling.is_for_float16) return problem.modifier.scale;
    return problem.modifier.scale / magnitudes_of(sequence, kv_head).ds_scale() / kFloat16PScale;
  }
  SOFTFUSE_INLINE float dv_factor() const {
    return problem.dropout.factor / (scaling.is_for_float16 ? kFloat16PScale : 1);
  }

  SOFTFUSE_INLINE bool tiles_add_to_bias() const { return wants_bias && bias_shape[3] > 1; }

  // The power of two that turns terms into integers, or NaN if one of them is not finite.
  SOFTFUSE_INLINE double bias_factor() const {
    if (bias_terms != BiasTerms::kAddedAsIntegers) return 1;
    const double bound = bits_as<float>(control->largest_bias_term) * rows_per_bias;
    if (!(bound < HUGE_VAL)) return kNaN;
    return bits_as<double>(bits_as<uint64_t>(0x1p61 / max(bound, 0x1p-200)) >> 52 << 52);
  }

  // `term` has been multiplied by that factor.
  SOFTFUSE_INLINE void add_to_bias(double term, int sequence, int head, int query, int key) const {
    if (term == 0) return;
    if (bias_terms == BiasTerms::kMeasured) {
      raise_magnitude(control->largest_bias_term, static_cast<float>(term));
    } else if (bias_terms == BiasTerms::kAddedAsDoubles) {
      add_atomically(bias_sums.element<double>(sequence, head, query, key), term);
    } else {
      add_atomically<unsigned long long>(
          bias_sums.element<unsigned long long>(sequence, head, query, key), llrint(term));
    }
  }

  AttentionProblem problem;
  AttentionResults results;
  AttentionResults upstream;
  Gradients gradients;
  bool is_deterministic = false;
  bool wants_bias = false;
  BiasTerms bias_terms = BiasTerms::kAddedAsDoubles;
  int bias_shape[4] = {};
  double rows_per_bias = 0;  // How many rows of scores share one of the bias

  Chunk chunk;
  BlockLayout query_blocks;  // Of the queries
  int query_block_count = 0;
  Scaling scaling;

  // In the workspace, for the whole batch.
  Control* control = nullptr;
  Sequence* sequences = nullptr;  // Of a packed batch, and then its padding
  Magnitudes* magnitudes = nullptr;
  View<4> bias_sums;
  double* sink_sums = nullptr;
  // And for the chunk.
  int* work_counters = nullptr;  // Of each side
  float* stats = nullptr;
  float* references = nullptr;
  SpanSummary* span_summaries = nullptr;  // For each query block
  SpanGroup* span_groups = nullptr;
};

}  // namespace softfuse::backward
