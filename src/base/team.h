// Auxiliary kernels: small ones that are written once for every device.
//
// One has `run(item)`, which is for a thread, or `run(team, item)`. A team is the lanes that share
// an item: some of a warp on a GPU, and one thread on the CPU. All of them make each call on it.
#pragma once

#include "base/range.h"

namespace softfuse {

// A team of one. `cuda::Lanes` is the other kind.
struct Solo {
  static constexpr int kLanes = 1;

  SOFTFUSE_INLINE static int lane() { return 0; }
  // How many of the lanes before this one pass true.
  SOFTFUSE_INLINE static int rank(bool /*is_counted*/) { return 0; }
  // Bit i is what lane i passes.
  SOFTFUSE_INLINE static uint32_t vote(bool is_set) { return is_set ? 1 : 0; }
  SOFTFUSE_INLINE static int count(bool is_counted) { return is_counted ? 1 : 0; }
  SOFTFUSE_INLINE static int from_lane(int value, int /*lane*/) { return value; }
  SOFTFUSE_INLINE static int least(int value) { return value; }
  SOFTFUSE_INLINE static int greatest(int value) { return value; }
  // The lanes then see each other's writes.
  SOFTFUSE_INLINE static void sync() {}
  // Every lane gets the result, and has then finished its earlier reads.
  SOFTFUSE_INLINE static auto reduce(auto value, auto /*combine*/) { return value; }
};

template <class AuxKernel>
concept Cooperative = requires(const AuxKernel& kernel) {
  kernel.run(Solo{}, 0);
};

SOFTFUSE_INLINE void run_item(const Cooperative auto& kernel, auto team, auto item) {
  kernel.run(team, item);
}
SOFTFUSE_INLINE void run_item(const auto& kernel, auto /*team*/, auto item) { kernel.run(item); }

template <class T>
SOFTFUSE_INLINE T sum_over(auto team, T value) {
  return team.reduce(value, [](T a, T b) { return a + b; });
}

SOFTFUSE_INLINE float max_over(auto team, float value) {
  return team.reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

// The lanes take turns at every `kStep`th index.
template <int kStep = 1>
SOFTFUSE_INLINE void for_each_in(auto team, Range range, auto body) {
  for (int64_t index = int64_t{range.begin} + team.lane() * kStep; index < range.end;
       index += team.kLanes * kStep) {
    body(static_cast<int>(index));
  }
}

// For each eight bytes. Unlike a memset on a GPU, it overlaps the launches around it.
struct ClearWords {
  SOFTFUSE_INLINE void run(int64_t item) const { static_cast<uint64_t*>(words)[item] = 0; }

  void* words;
};

}  // namespace softfuse
