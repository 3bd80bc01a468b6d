// A row of a table that has no general kernel leaves the kinds that it lacks to a later row.
#pragma once

#include "arch/cuda/attention/variants.h"

namespace softfuse::sm90 {

constexpr bool serves(const auto& row, cuda::Scores needed) {
  return row.local_bytes.of[static_cast<int>(row.local_bytes.leanest_for(needed))] != cuda::kNone;
}

}  // namespace softfuse::sm90
