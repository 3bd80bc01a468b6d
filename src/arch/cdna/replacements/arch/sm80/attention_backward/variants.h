// The table of backward kernels for gfx942 and gfx950. The second row needs the LDS of gfx950.
#pragma once

#include "arch/sm80/attention_backward/shape.h"

namespace softfuse::backward::sm80 {

// No tile of keys sums dQ too, since the two warps of a wave would need different right operands.
// clang-format off
inline constexpr std::array kVariants = {
    Variant{{{128, 8, 1, 32, 1}, {128, 8, 1, 32, 1}, {}}, {64, kNone, kNone, kNone, kNone, 192}},
    Variant{{{256, 8, 1, 32, 1}, {256, 8, 1, 32, 1}, {}}, {64, kNone, kNone, kNone, kNone, 192}},
    Variant{{{  0, 8, 1, 64, 1}, {  0, 8, 1, 64, 1}, {}}, {64, kNone, kNone, kNone, kNone, 192}},
};
// clang-format on

}  // namespace softfuse::backward::sm80
