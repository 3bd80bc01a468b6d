// The small kernels before and after the tiles, written once for every device (math/team.h).
#pragma once

#include <variant>

#include "attention/backward/job.h"
#include "attention/backward/query_slot.h"
#include "math/team.h"

namespace softfuse::backward {

SOFTFUSE_INLINE void store_gradient(float value, DType dtype, std::byte* address) {
  with_float_type(dtype, [=](auto type) {
    *reinterpret_cast<decltype(type)*>(address) = static_cast<decltype(type)>(value);
  });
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

// For each few rows of each slot of each head, since finding them costs more than reading one. A
// row without a query or without keys gets no weights.
struct PrepareRows : Job {
  static constexpr bool kIsTeamwork = true;
  static constexpr int kRows = 4;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    // A slot's rows are a power of two.
    const int first_row = static_cast<int>(item * kRows & (slot_rows() - 1));
    const auto run = static_cast<int>(item * kRows >> (31 - leading_zeros(slot_rows())));
    const QuerySlot slot(*this, run);
    if (item < word_count && Team::lane() == 0) words_to_clear[item] = 0;
    // Loaded first, so that they arrive together with the rows.
    float lses[kRows];
    SOFTFUSE_UNROLL
    for (int i = 0; i < kRows; ++i)
      lses[i] = slot.has(first_row + i) ? slot.value(results.lse, first_row + i) : kInfinity;
    float dots[kRows] = {};
    if (slot.has(first_row + kRows - 1)) multiply<Team>(slot, first_row, dots);

    float* const slot_stats = stats_of(0, run);  // Heads follow each other.
    for_each_in<Team>({0, kRows}, [&](int own) {
      // Such an lse has no digit left to tell its weights by, and they could overflow.
      constexpr float kLargestLse = 0x1p24F;
      const int row = first_row + own;
      const float lse = select(lses, own);
      const bool is_weightless = fabsf(lse) >= kLargestLse;
      float delta = select(dots, own);
      if (upstream.lse && !is_weightless) delta -= slot.value(upstream.lse, row);
      slot_stats[row] = is_weightless ? kInfinity : lse * lse_unit;
      slot_stats[slot_rows() + row] = is_weightless ? 0 : delta;
    });
  }

  // At most one for each item. Clearing them here saves a launch.
  uint64_t* words_to_clear;
  int64_t word_count;

 private:
  // Unlike an index, it leaves them in registers.
  SOFTFUSE_INLINE static float select(const float (&values)[kRows], int index) {
    float chosen = values[0];
    SOFTFUSE_UNROLL
    for (int i = 1; i < kRows; ++i) chosen = i == index ? values[i] : chosen;
    return chosen;
  }

  // The last of the rows stands in for those that the slot lacks.
  template <class Team>
  SOFTFUSE_INLINE void multiply(const QuerySlot& slot, int first_row, float (&dots)[kRows]) const {
    const auto add_products = [&](auto load) {
      const auto add = [&](int column) {
        SOFTFUSE_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const int row = first_row + (slot.has(first_row + i) ? i : kRows - 1);
          const Octet out = load(slot.row(results.out, row, problem.dim_v), column);
          const Octet of_out = load(slot.row(upstream.out, row, problem.dim_v), column);
          float sum = 0;
          for (int j = 0; j < kOctet; ++j) sum = fmaf(out.values[j], of_out.values[j], sum);
          dots[i] += sum;
        }
      };
      for_each_in<Team>({0, problem.dim_v}, add, kOctet);
    };
    // Without branches between them, the rows' loads all wait together.
    if (problem.dim_v % kOctet == 0 && results.out.rows_aligned_to(16) &&
        upstream.out.rows_aligned_to(16)) {
      with_operand_type(results.out.dtype, [&](auto type) {
        add_products(
            [](const Row& row, int column) { return row.load_whole<decltype(type)>(column); });
      });
    } else {
      add_products([](const Row& row, int column) { return row.load(column); });
    }
    for (float& dot : dots) dot = sum_over<Team>(dot);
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
    double sum = has_bad_offsets() ? kNaN : 0;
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
