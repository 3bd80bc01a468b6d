// What the host hands to the forward kernels on Hopper.
#pragma once

#include <cuda.h>

#include "arch/cuda/attention/params.h"
#include "arch/sm90/attention/variants.h"

namespace softfuse::sm90 {

struct ForwardParams : cuda::CommonParams {
  CUtensorMap prefill_queries;
  CUtensorMap decode_queries;  // If their tiles have another shape
  CUtensorMap keys;            // For pages, these two only if `pages_take_boxes`
  CUtensorMap values;
  CUtensorMap out;  // If `out_takes_tma`
  bool out_takes_tma;
  bool pages_take_boxes;
  bool pages_are_vectorized;
  bool pages_take_offsets;  // They take no boxes, and 32 bits count the vectors of either cache.
};

// Each is compiled in a file of its own.
template <int kVariant, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm90
