// What the host hands to the backward kernels for Ampere and later GPUs.
#pragma once

#include "arch/cuda/attention_backward/tile_lists.h"
#include "arch/sm80/attention_backward/variants.h"

namespace softfuse::backward::sm80 {

inline constexpr int kWideVariant = kVariants.size() - 1;

constexpr Shape shape_of(int variant, GradientSet gradient_set, cuda::Scores scores) {
  return kVariants[variant].shapes[static_cast<size_t>(gradient_set)].for_scores(scores);
}

constexpr bool has_kernel(int variant, GradientSet gradient_set) {
  return shape_of(variant, gradient_set, cuda::Scores::kPlain).warps > 0;
}

// What a thread keeps of its accumulators when it flushes them, at most.
inline constexpr int kFlushFloats = 128;

struct Params : CommonParams {
  GradientSet gradient_set;
  Schedule schedule;
  TileLists lists;
  // q and dO, or k and v.
  View<4> own[2];
  View<4> other[2];
  int stages;
  float* flushed;   // A tile for each CTA, if any is long enough
  float* dq_accum;  // [head][query block][16 rows][dQ tile], for kBoth
};

// Each is compiled in a file of its own.
template <int kVariant, cuda::Scores kScores>
void launch_tiles(const Params& params, int workers, void* stream);

void launch_rounding(const Params& params, int columns, void* stream);

}  // namespace softfuse::backward::sm80
