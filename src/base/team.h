// A team is the lanes that share an item, so one auxiliary kernel serves a warp or any thread.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "base/range.h"

namespace softfuse {

// A team of one. `cuda::Lanes` is the other kind. All of a team's lanes make each call.
struct Solo {
  static constexpr int kLanes = 1;

  SOFTFUSE_INLINE static int lane() { return 0; }
  // How many of the lanes before this one pass true.
  SOFTFUSE_INLINE static int rank(bool /*is_counted*/) { return 0; }
  // Every lane gets the result, and has then finished its earlier reads.
  template <class T, class Combine>
  SOFTFUSE_INLINE static T reduce(T value, Combine /*combine*/) {
    return value;
  }
};

template <class Team, class T>
SOFTFUSE_INLINE T sum_over(T value) {
  return Team::reduce(value, [](T a, T b) { return a + b; });
}

template <class Team>
SOFTFUSE_INLINE float max_over(float value) {
  return Team::reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

// The lanes take turns at every `step`th index.
template <class Team, class Body>
SOFTFUSE_INLINE void for_each_in(Range range, Body body, int step = 1) {
  for (int64_t index = int64_t{range.begin} + Team::lane() * step; index < range.end;
       index += Team::kLanes * step) {
    body(static_cast<int>(index));
  }
}

// Others may be raising it too.
SOFTFUSE_INLINE void raise_flag(uint8_t& flag) {
#ifdef __CUDA_ARCH__
  if (flag == 0) flag = 1;
#else
  __atomic_store_n(&flag, 1, __ATOMIC_RELAXED);
#endif
}

}  // namespace softfuse
