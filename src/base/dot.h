#pragma once

#include "base/rows.h"
#include "base/team.h"

namespace softfuse {

SOFTFUSE_INLINE float dot(auto team, const Row& a, const Row& b) {
  Vec8 sums{};
  for_each_in<kVecWidth>(team, {0, a.width}, [&](int column) {
    const Vec8 left = a.load(column);
    const Vec8 right = b.load(column);
    for (int i = 0; i < kVecWidth; ++i) sums.values[i] += left.values[i] * right.values[i];
  });
  float sum = 0;
  for (const float part : sums.values) sum += part;
  return sum_over(team, sum);
}

}  // namespace softfuse
