// A checked call of the backward pass, and what its kernels leave for each other.
#pragma once

#include <cstdint>

#include "attention/problem.h"
#include "attention/results.h"
#include "math/divisor.h"
#include "math/rows.h"

namespace softfuse::backward {

// Numbers the runs of `rows` tokens in a batch, without a pass over it. A packed sequence may get
// one more than it needs.
struct Slots {
  SOFTFUSE_INLINE int first_of(const Offsets& offsets, int sequence) const {
    if (!offsets.values) return sequence * rows.quotient_up(offsets.tokens);
    return rows.quotient(static_cast<int>(offsets[sequence])) + sequence;
  }

  // Past the last sequence's slots, that is the number of sequences.
  SOFTFUSE_INLINE int sequence_of(const Offsets& offsets, int slot) const {
    if (!offsets.values) return slot / rows.quotient_up(offsets.tokens);
    int low = 0;
    for (int high = offsets.sequences; low < high;) {
      const int middle = high - (high - low) / 2;
      first_of(offsets, middle) <= slot ? low = middle : high = middle - 1;
    }
    return low;
  }

  int64_t count(const Offsets& offsets) const {
    if (!offsets.values) return int64_t{offsets.sequences} * rows.quotient_up(offsets.tokens);
    return int64_t{rows.quotient(offsets.tokens)} + offsets.sequences;
  }

  Divisor rows;
};

// It starts as zeros.
struct Control {
  int next_tickets[2];
  uint8_t has_bad_offsets;
  // As the bits of floats, for the bias's gradient.
  uint32_t largest_upstream_sum;
  uint32_t largest_value;
  uint32_t largest_delta;
};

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

  // The bias's gradient is summed in fixed point, so the order of the terms changes no bit. This is
  // the power of two that they are multiplied by, or NaN.
  SOFTFUSE_INLINE float bias_factor() const {
    const double largest_sum = bits_as<float>(control->largest_upstream_sum);
    const double bound = (largest_sum * bits_as<float>(control->largest_value) +
                          bits_as<float>(control->largest_delta)) *
                         rows_per_bias;
    if (!(bound < HUGE_VAL)) return kNaN;
    const auto factor = static_cast<float>(clamped(0x1p61 / bound, 0x1p-120, 0x1p120));
    return bits_as<float>(bits_as<uint32_t>(factor) & 0x7F800000);
  }

  SOFTFUSE_INLINE void add_to_bias(float scaled, int sequence, int head, int query, int key) const {
    if (scaled == 0) return;
    auto* const sum = &bias_sums.element<unsigned long long>(sequence, head, query, key);
#ifdef __CUDA_ARCH__
    atomicAdd(sum, llrintf(scaled));
#else
    __atomic_fetch_add(sum, llrintf(scaled), __ATOMIC_RELAXED);
#endif
  }

  AttentionProblem problem;
  AttentionResults results;
  AttentionResults upstream;
  Gradients gradients;
  bool is_deterministic = false;
  bool wants_bias = false;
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
