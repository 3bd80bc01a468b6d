// The auxiliary kernel that writes FP8 caches with scales for each token, and computes those.
#pragma once

#include "base/rows.h"
#include "ops/kv_cache/write_problem.h"

namespace softfuse {

// For each token and head. A group's scale maps its largest magnitude to FP8's.
struct QuantiseTokens : WriteProblem {
  struct Scales : TokenScales {
    int columns = 0;
    bool are_written = false;
  };

  int64_t items() const { return rows(); }

  SOFTFUSE_INLINE void run(auto team, int64_t item) const {
    const int64_t slot = slots.load_index(item / heads);
    if (slot < 0 || slot >= slot_count) return;
    const KeyPlace place{static_cast<int>(slot / page_size), static_cast<int>(slot % page_size)};
    write_side(team, keys, key_scales, item, place);
    write_side(team, values, value_scales, item, place);
  }

  Scales key_scales;
  Scales value_scales;

 private:
  SOFTFUSE_INLINE void write_side(auto team, const Side& side, const Scales& scales, int64_t item,
                                  KeyPlace place) const {
    if (side.dim == 0 && !scales.are_written) return;
    const auto head = static_cast<int>(item % heads);
    const Row row{
        {side.source.at(item / heads, head), {side.source.stride_bytes[2]}, side.source.dtype},
        scales.columns};
    const float largest_stored = side.cache.dtype == DType::kFloat8E4M3   ? 448.0F
                                 : side.cache.dtype == DType::kFloat8E5M2 ? 57344.0F
                                                                          : 240.0F;
    for (int first = 0; first < scales.columns; first += scales.group_columns.value()) {
      const Range group{first, first + scales.group_columns.value()};
      float largest = 0;
      for_each_in<kVecWidth>(team, group, [&](int column) {
        const Vec8 vec = row.load(column);
        for (const float value : vec.values) largest = fmaxf(largest, fabsf(value));
      });
      // Zeros and infinities must not turn into NaN.
      const float scale =
          max(divide_exactly(min(max_over(team, largest), FLT_MAX), largest_stored), FLT_MIN);
      if (scales.are_written && team.lane() == 0)
        *reinterpret_cast<float*>(scales.at(place, head, first)) = scale;
      for_each_in(team, {first, min(group.end, side.dim)}, [&](int column) {
        side.cache.store_float(divide_exactly(row.load_float(column), scale), place.page,
                               place.slot, head, column);
      });
    }
  }
};

}  // namespace softfuse
