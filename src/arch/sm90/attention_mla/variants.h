// The table of Hopper's kernels for MLA: pages whose values are the keys' first columns.
#pragma once

#include "arch/sm90/attention/params.h"

namespace softfuse::sm90::mla {

struct Variant {
  Source source;
  int key_stages;
  int fp8_stages;
  cuda::LocalBytes local_bytes;
};

inline constexpr std::array kVariants = {
    Variant{Source::kPages, 4, 0, {0, kNone, kNone, kNone, kNone, kNone}},
    Variant{Source::kFp8Pages, 3, 2, {0, kNone, kNone, kNone, kNone, kNone}},
    Variant{Source::kScaledPages, 4, 0, {0, kNone, kNone, kNone, kNone, kNone}},
};

inline constexpr int kDim = 576;
// Of a cache with scales for each token.
inline constexpr int kLatents = 512;
inline constexpr int kGroupColumns = 128;

// The fused kernel's row, whose plan and parameters this one takes. Scaled pages reach the GEMMs in
// the queries' type.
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
