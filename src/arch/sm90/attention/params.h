// What the host hands to the forward kernels on Hopper.
#pragma once

#include "arch/cuda/attention/params.h"
#include "arch/sm90/attention/variants.h"
#include "arch/sm90/tensor_map.h"

namespace softfuse::sm90 {

struct ForwardParams : cuda::CommonParams {
  CUtensorMap prefill_queries{};
  CUtensorMap decode_queries{};  // If their tiles have another shape
  CUtensorMap keys{};            // For pages, these two only if `pages_take_boxes`
  CUtensorMap values{};
  CUtensorMap out{};   // If `out_takes_tma`
  CUtensorMap bias{};  // For `Scores::kBiased`

  bool out_takes_tma = false;
  bool pages_take_boxes = false;
  bool pages_are_vectorized = false;
  // They take no boxes, and 32 bits count the vectors of either cache.
  bool pages_take_offsets = false;
  bool spans_take_small_boxes = false;
};

// TMA takes a bias from a multiple of this many keys.
inline constexpr int kBiasAlignment = 8;

// The queries of a warpgroup, which are also a box of their tensor map.
inline constexpr int kWarpgroupRows = 64;

// With the maps of q and out, and those of k and v unless they are paged. Those take boxes of this
// many keys, out of a block.
ForwardParams make_params(const cuda::CommonParams& common, int key_box, int value_box);
void map_out(ForwardParams& params);

// Each is compiled in a file of its own.
template <int kVariant, Scores kScores>
void launch_forward(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm90
