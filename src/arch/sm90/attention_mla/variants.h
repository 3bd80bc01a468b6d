// The table of Hopper's kernels for MLA: pages whose values are the keys' first columns.
#pragma once

#include "arch/sm90/attention/params.h"

namespace softfuse::sm90::mla {

struct Variant {
  Source source;
  cuda::LocalBytes local_bytes;
};

inline constexpr std::array kVariants = {
    Variant{Source::kPages, {32, kNone, kNone, kNone, kNone, kNone}},
    Variant{Source::kFp8Pages, {48, kNone, kNone, kNone, kNone, kNone}},
    Variant{Source::kScaledPages, {32, kNone, kNone, kNone, kNone, kNone}},
};

inline constexpr int kDim = 576;
inline constexpr int kLatents = 512;  // The rotary columns follow them.
// The latents are loaded in groups of this many columns, and may have a scale for each.
inline constexpr int kGroupColumns = 128;
// A wgmma of fewer columns takes as long.
inline constexpr int kBlockKeys = 64;

// The fused kernel's row, whose tiles and parameters this one takes. Scaled pages reach the GEMMs
// in the queries' type.
constexpr int fused_variant_for(Source source) {
  if (source == Source::kScaledPages) source = Source::kPages;
  int index = 0;
  while (sm90::kVariants[index].source != source || sm90::kVariants[index].shape.dim != kDim)
    ++index;
  return index;
}

template <int kVariant>
void launch(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm90::mla
