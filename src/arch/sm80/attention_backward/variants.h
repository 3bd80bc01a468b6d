// The table of backward kernels for Ampere and later GPUs.
#pragma once

#include "arch/sm80/attention_backward/shape.h"

namespace softfuse::backward::sm80 {

// The first that fits is the fastest.
// clang-format off
inline constexpr std::array kVariants = {
    Variant{{{128, 4, 2, 64, 2}, {128, 4, 2, 32, 2}, {128, 4, 2, 32, 2}},             {32, 96, kNone, kNone, kNone, 128}},
    Variant{{{256, 4, 2, 32, 2}, {256, 4, 1, 64, 2}, {256, 8, 2, 64, 1, true}},       {32, 96, kNone, kNone, kNone, 96}},
    Variant{{{384, 8, 1, 32, 1}, {384, 8, 1, 64, 1, true}, {384, 8, 1, 64, 1, true}}, {32, kNone, kNone, kNone, kNone, 96}},
    Variant{{{512, 8, 1, 32, 1}, {512, 8, 1, 64, 1, true}, {512, 8, 1, 64, 1, true}}, {32, kNone, kNone, kNone, kNone, 96}},
    Variant{{{},                 {512, 8, 1, 32, 1, true}, {512, 8, 1, 32, 1, true}}, {32, kNone, kNone, kNone, kNone, 96}},
    Variant{{{  0, 8, 1, 64, 1}, {  0, 8, 1, 64, 1}, {}},                             {32, kNone, kNone, kNone, kNone, 160}},
};
// clang-format on

}  // namespace softfuse::backward::sm80
