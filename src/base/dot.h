#pragma once

#include "base/rows.h"
#include "base/team.h"

namespace softfuse {

template <class Team>
SOFTFUSE_INLINE float dot(const Row& a, const Row& b) {
  Vec8 sums{};
  const auto add = [&](int column) {
    const Vec8 left = a.load(column);
    const Vec8 right = b.load(column);
    for (int i = 0; i < kVecWidth; ++i) sums.values[i] += left.values[i] * right.values[i];
  };
  for_each_in<Team>({0, a.width}, add, kVecWidth);
  float sum = 0;
  for (const float part : sums.values) sum += part;
  return sum_over<Team>(sum);
}

}  // namespace softfuse
