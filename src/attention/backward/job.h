// A checked call of the backward pass, and what its kernels leave for each other.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "attention/results.h"
#include "math/atomic.h"
#include "math/divisor.h"
#include "math/rows.h"

namespace softfuse::backward {

// For things that are numbered sequence by sequence, from `first_of(sequence)`. Past the last
// sequence's, it gives the number of sequences.
template <class FirstOf>
SOFTFUSE_INLINE int sequence_of(const Offsets& offsets, int number, FirstOf first_of) {
  if (!offsets.values) return number / greater(first_of(1), 1);
  int low = 0;
  for (int high = offsets.sequences; low < high;) {
    const int middle = high - (high - low) / 2;
    first_of(middle) <= number ? low = middle : high = middle - 1;
  }
  return low;
}

// A slot is a run of `rows` tokens of one sequence. This numbers a batch's without a pass over it,
// so a packed sequence may get one more than it needs.
struct Slots {
  SOFTFUSE_INLINE int first_of(const Offsets& offsets, int sequence) const {
    if (!offsets.values) return sequence * rows.quotient_up(offsets.tokens);
    return rows.quotient(static_cast<int>(offsets[sequence])) + sequence;
  }

  SOFTFUSE_INLINE int sequence_of(const Offsets& offsets, int slot) const {
    return backward::sequence_of(offsets, slot,
                                 [&](int index) { return first_of(offsets, index); });
  }

  int64_t count(const Offsets& offsets) const {
    if (!offsets.values) return int64_t{offsets.sequences} * rows.quotient_up(offsets.tokens);
    return int64_t{rows.quotient(offsets.tokens)} + offsets.sequences;
  }

  Divisor rows;
};

// It starts as zeros.
struct Control {
  uint8_t has_bad_offsets;
  uint32_t largest_bias_term;  // The bits of a float
  int next_tickets[2];         // From here on, the workspace is cleared for each run of the tiles.
};

// What becomes of a term of the bias's gradient. Integers give the same sum in any order, but their
// scale has to be measured first.
enum class BiasTerms : uint8_t { kAddedAsDoubles, kMeasured, kAddedAsIntegers };

struct Gradients {
  View<4> q;
  View<4> k;
  View<4> v;
  View<1> sinks;
  View<4> bias;
};

// A score's gradient is exp(score - lse) x (upstream out . value - delta).
struct RowStats {
  float lse;
  float delta;
};

struct Job {
  // A dense batch does not wait for the flag's load, or for its clearing.
  SOFTFUSE_INLINE bool has_bad_offsets() const {
    return problem.batch.is_packed() && control->has_bad_offsets != 0;
  }

  // For sound offsets.
  SOFTFUSE_INLINE Sequence sequence(int index) const {
    const Batch& batch = problem.batch;
    if (!batch.is_packed()) return batch.dense_sequence(index);
    return {index, batch.queries.span(index), batch.keys.span(index)};
  }

  SOFTFUSE_INLINE int slot_rows() const { return slots.rows.value(); }

  // The slot's values of lse, and then those of delta. A sequence's slots count back from its end.
  SOFTFUSE_INLINE float* stats_of(int head, int slot) const {
    return stats + (int64_t{head} * slot_count + slot) * 2 * slot_rows();
  }

  // `from_end` is 0 for a sequence's last query.
  SOFTFUSE_INLINE RowStats row_stats(int head, int first_slot, int from_end) const {
    const float* lse = stats_of(head, first_slot + slots.rows.quotient(from_end)) +
                       (slot_rows() - 1 - slots.rows.remainder(from_end));
    return {lse[0], lse[slot_rows()]};
  }

  SOFTFUSE_INLINE bool tiles_add_to_bias() const { return wants_bias && bias_shape[3] > 1; }

  // The power of two that turns terms into integers, or NaN if one of them is not finite.
  SOFTFUSE_INLINE double bias_factor() const {
    if (bias_terms != BiasTerms::kAddedAsIntegers) return 1;
    const double bound = bits_as<float>(control->largest_bias_term) * rows_per_bias;
    if (!(bound < HUGE_VAL)) return kNaN;
    return bits_as<double>(bits_as<uint64_t>(0x1p61 / greater(bound, 0x1p-200)) >> 52 << 52);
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

  Slots slots;  // Of the queries
  int slot_count = 0;
  float lse_unit = 1;  // What the stored lse has been multiplied by
  Control* control = nullptr;
  float* stats = nullptr;
  View<4> bias_sums;
};

}  // namespace softfuse::backward
