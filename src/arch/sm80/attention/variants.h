// The table of forward kernels for Ampere and later GPUs.
#pragma once

#include "arch/sm80/attention/shape.h"

namespace softfuse::sm80 {

// The first that fits is the fastest.
// clang-format off
inline constexpr std::array kVariants = {
    //                                  key  value      M     block  CTAs
    //                                 bytes bytes    tiles   keys  per SM
    Variant{Use::kTensor,             { 128,  128,      2,    128,    2}, {16, 96, kNone, kNone, kNone, 192}},
    Variant{Use::kTensor,             { 256,  256,      2,     64,    2}, {32, 128, kNone, kNone, kNone, 256}},
    Variant{Use::kTensor,             { 384,  256,      2,     64,    2}, {32, kNone, kNone, kNone, kNone, 288}},
    Variant{Use::kTensor,             { 512,  512,      1,     64,    2}, {16, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kTensor,             {   0,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 160}},
    Variant{Use::kPagesForFewQueries, { 128,  128,      1,     64,    4}, {32, kNone, 64, kNone, kNone, 160}},
    Variant{Use::kPagesForFewQueries, { 256,  256,      1,     64,    3}, {32, kNone, 64, kNone, kNone, 128}},
    Variant{Use::kPages,              { 128,  128,      2,     96,    2}, {40, kNone, 128, kNone, kNone, 224}},
    Variant{Use::kPages,              { 256,  256,      2,     64,    2}, {96, kNone, 128, kNone, kNone, 240}},
    Variant{Use::kPages,              { 384,  256,      2,     64,    2}, {96, kNone, kNone, kNone, kNone, 224}},
    Variant{Use::kPages,              { 512,  512,      1,     64,    2}, {16, kNone, 64, kNone, kNone, 128}},
    Variant{Use::kPages,              {   0,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kScaledPages,        { 256,  256,      1,     64,    3}, {kNone, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kScaledPages,        { 512,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 128}},
    Variant{Use::kScaledPages,        {   0,  512,      1,     64,    2}, {kNone, kNone, kNone, kNone, kNone, 192}},
};
// clang-format on

}  // namespace softfuse::sm80
