// The small kernels before and after the tiles, written once for every device (math/team.h).
#pragma once

#include <variant>

#include "attention/backward/job.h"
#include "math/dot.h"
#include "math/team.h"

namespace softfuse::backward {

SOFTFUSE_INLINE void store_gradient(float value, DType dtype, std::byte* address) {
  with_float_type(dtype, [=](auto type) {
    *reinterpret_cast<decltype(type)*>(address) = static_cast<decltype(type)>(value);
  });
}

// A row's loads come one after the other, so on a GPU its lines are asked for first.
template <class Team>
SOFTFUSE_INLINE void prefetch_rows([[maybe_unused]] const Row& a, [[maybe_unused]] const Row& b) {
#ifdef __CUDA_ARCH__
  const Row row = Team::lane() % 2 == 0 ? a : b;
  const int column = Team::lane() / 2 * 4 * kOctet;
  if (column < row.width) asm volatile("prefetch.global.L1 [%0];" ::"l"(row.at(column)));
#endif
}

// For each offset of a packed batch. Keys that two sequences claim have no one gradient, so one bad
// offset turns every gradient into NaN.
struct CheckOffsets : Job {
  static constexpr bool kIsTeamwork = false;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    const auto is_bad = [index = static_cast<int>(item)](const Offsets& offsets) {
      return offsets.is_suspect(index) ||
             (index > 0 && offsets[index - 1] < offsets[index] - offsets.max_length);
    };
    if (is_bad(problem.batch.queries) || is_bad(problem.batch.keys))
      raise_flag(control->has_bad_offsets);
  }
};

// For each row of each slot of each head. One without a query or without keys gets no weights.
struct PrepareRows : Job {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    // A slot's rows are a power of two.
    const int row = static_cast<int>(item) & (slot_rows() - 1);
    const auto run = static_cast<int>(item >> (31 - leading_zeros(slot_rows())));
    const int head = run / slot_count;
    const int slot = run - head * slot_count;
    const RowStats measured = measure<Team>(head, slot, row);
    if (Team::lane() != 0) return;
    stats_of(head, slot)[row] = measured.lse;
    stats_of(head, slot)[slot_rows() + row] = measured.delta;
  }

  template <class Team>
  SOFTFUSE_INLINE RowStats measure(int head, int slot, int row) const {
    constexpr RowStats kWeightless{kInfinity, 0};
    // Such an lse has no digit left to tell its weights by, and they could overflow.
    constexpr float kLargestLse = 0x1p24F;
    const Batch& batch = problem.batch;
    if (batch.is_packed() && control->has_bad_offsets != 0) return kWeightless;
    const int index = slots.sequence_of(batch.queries, slot);
    if (index == batch.size()) return kWeightless;
    const Sequence owner = sequence(index);
    const int block = slot - slots.first_of(batch.queries, index);
    const int token = owner.queries.end - block * slot_rows() - (slot_rows() - row);
    if (token < owner.queries.begin) return kWeightless;

    const int outer = batch.outer_index(owner);
    const float lse = results.lse.element<float>(outer, head, token);
    const float of_lse = upstream.lse ? upstream.lse.element<float>(outer, head, token) : 0;
    const Row out = row_of(results.out, problem.dim_v, outer, token, head);
    const Row of_out = row_of(upstream.out, problem.dim_v, outer, token, head);
    prefetch_rows<Team>(out, of_out);
    const float delta = dot<Team>(out, of_out) - of_lse;
    return fabsf(lse) >= kLargestLse ? kWeightless : RowStats{lse * lse_unit, delta};
  }
};

// For each row of scores, under a bias that is the same for all keys. Their gradients cancel, but
// for the lse's and what the sink takes.
struct AddRowsToBias : Job {
  static constexpr bool kIsTeamwork = false;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    const Offsets& queries = problem.batch.queries;
    const auto head = static_cast<int>(item % problem.heads);
    const auto query = static_cast<int>(item / problem.heads % queries.tokens);
    const auto index = static_cast<int>(item / problem.heads / queries.tokens);
    const RowStats row =
        row_stats(head, slots.first_of(queries, index), queries.tokens - 1 - query);
    if (row.lse == kInfinity) return;
    const float of_lse = upstream.lse ? upstream.lse.element<float>(index, head, query) : 0;
    const float sink = problem.sink(Sequence::Kind::kValid, head);
    add_to_bias((of_lse + expf(sink - row.lse / lse_unit) * row.delta) * bias_factor(), index, head,
                query, 0);
  }
};

// For each element of the bias.
struct RoundBias : Job {
  static constexpr bool kIsTeamwork = false;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    int64_t at[4];
    for (int axis = 3; axis >= 0; item /= bias_shape[axis--]) at[axis] = item % bias_shape[axis];
    const std::byte* address = bias_sums.at(at[0], at[1], at[2], at[3]);
    const double sum = bias_terms == BiasTerms::kAddedAsDoubles
                           ? *reinterpret_cast<const double*>(address)
                           : static_cast<double>(*reinterpret_cast<const int64_t*>(address));
    store_gradient(static_cast<float>(sum / bias_factor()), gradients.bias.dtype,
                   gradients.bias.at(at[0], at[1], at[2], at[3]));
  }
};

// For each slot of each head. Its sum takes the place of its first delta.
struct SumSinkSlots : Job {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    const auto head = static_cast<int>(item / slot_count);
    const float sink = problem.rule.sinks.load_float(head) * lse_unit;
    float* const lse = stats_of(head, static_cast<int>(item % slot_count));
    float* const deltas = lse + slot_rows();
    float sum = 0;
    for_each_in<Team>({0, slot_rows()}, [&](int row) {
      if (lse[row] != kInfinity) sum -= expf((sink - lse[row]) / lse_unit) * deltas[row];
    });
    sum = sum_over<Team>(sum);
    if (Team::lane() == 0) deltas[0] = sum;
  }
};

// For each head.
struct RoundSinks : Job {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t head) const {
    double sum = control->has_bad_offsets != 0 ? kNaN : 0;
    for_each_in<Team>({0, slot_count}, [&](int slot) {
      sum += stats_of(static_cast<int>(head), slot)[slot_rows()];
    });
    sum = sum_over<Team>(sum);
    if (Team::lane() == 0)
      store_gradient(static_cast<float>(sum), gradients.sinks.dtype, gradients.sinks.at(head));
  }
};

// For each token of a gradient. It writes those that no tile has.
struct ClearTokens {
  static constexpr bool kIsTeamwork = true;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    const bool is_spoiled = control->has_bad_offsets != 0;
    if (!is_spoiled && !clears_all && item < offsets[offsets.sequences]) return;
    Octet filler;
    for (float& value : filler.values) value = is_spoiled ? kNaN : 0;
    for (int head = 0; head < heads; ++head) {
      const Row row = row_of(gradient, width, static_cast<int>(item / offsets.tokens),
                             static_cast<int>(item % offsets.tokens), head);
      for_each_in<Team>(
          {0, width}, [&](int column) { row.store(column, filler); }, kOctet);
    }
  }

  const Control* control;
  Offsets offsets;
  View<4> gradient;
  int heads;
  int width;
  bool clears_all;
};

using Step = std::variant<CheckOffsets, PrepareRows, AddRowsToBias, RoundBias, SumSinkSlots,
                          RoundSinks, ClearTokens>;

}  // namespace softfuse::backward
