// The table of forward kernels for gfx942 and gfx950. Each fits 64 KB of LDS.
#pragma once

#include "arch/sm80/attention/shape.h"

namespace softfuse::sm80 {

// The first that fits is taken. Two warps make a wave. The budgets are for small arrays that are
// indexed at run time; no register may spill.
// clang-format off
inline constexpr std::array kVariants = {
    //                                  key  value      M     block  CTAs
    //                                 bytes bytes    tiles   keys  per CU  warps  holds queries
    Variant{Use::kTensor,             { 128,  128,      1,     96,    2,     8}, {64, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kTensor,             { 256,  256,      1,     64,    2,     8, true}, {64, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kTensor,             {   0,  512,      1,     64,    1,     8}, {kNone, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kPagesForFewQueries, { 128,  128,      1,     64,    4,     2}, {64, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kPagesForFewQueries, { 256,  256,      1,     64,    4,     2}, {64, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kPagesForFewQueries, {   0,  512,      1,     32,    4,     2}, {kNone, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kPages,              { 128,  128,      1,     96,    2,     8}, {64, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kPages,              { 256,  256,      1,     64,    2,     8, true}, {64, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kPages,              {   0,  512,      1,     64,    1,     8}, {kNone, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kScaledPages,        { 256,  256,      1,     32,    4,     4}, {kNone, kNone, kNone, kNone, kNone, 256}},
    Variant{Use::kScaledPages,        {   0,  512,      1,     32,    2,     4}, {kNone, kNone, kNone, kNone, kNone, 256}},
};
// clang-format on

}  // namespace softfuse::sm80
