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
};

inline constexpr int kDim = 576;

// It takes the plan and the parameters of the fused kernel for its head dims and source.
template <int kVariant>
void launch(const ForwardParams& params, void* stream);

}  // namespace softfuse::sm90::mla
