// The hidden gradient of the tokens that the forward pass differentiates. It waits in its own
// buffer for the upstream gradient, as float16 with a scale for each row, so that rounding it twice
// costs a bfloat16 gradient next to nothing, and a float16 one does not underflow before loss
// scaling.
#pragma once

#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

struct HeldRows {
  SOFTFUSE_INLINE Row held(int index) const {
    Row row = out[index];
    if (row.dtype == DType::kBFloat16) row.dtype = DType::kFloat16;
    return row;
  }

  Extent tokens;
  OrderedRows out;
  float* scales;  // For each of the call's tokens
  const float* factor;
};

// For each token of a block.
struct HoldSums : HeldRows {
  SOFTFUSE_INLINE void run(auto team, int index) const {
    if (index >= tokens.value()) return;
    const Row row = held(index);
    float largest = 0x1p-100F;
    for_each_in<kVecWidth>(team, {0, row.width}, [&](int column) {
      const Vec8 sum = sums.total(index, column, row.width);
      for (const float value : sum.values) largest = fmaxf(largest, fabsf(value));
    });
    const float scale = power_of_two_below(max_over(team, largest)) * 0x1p-14F;
    for_each_in<kVecWidth>(team, {0, row.width}, [&](int column) {
      Vec8 sum = sums.total(index, column, row.width);
      sum.scale(1 / scale);
      row.store(column, sum);
    });
    if (team.lane() == 0) scales[tokens.first + index] = scale * *factor;
  }

  Sums sums;
};

// For each token that is held.
struct ScaleHeldRows : HeldRows {
  SOFTFUSE_INLINE void run(auto team, int index) const {
    if (index >= tokens.value()) return;
    const Row source = held(index);
    const Row row = out[index];
    const float scale = scales[tokens.first + index] * *factor;
    for_each_in<kVecWidth>(team, {0, row.width}, [&](int column) {
      Vec8 values = source.load(column);
      values.scale(scale);
      row.store(column, values);
    });
  }
};

}  // namespace softfuse::vocab
