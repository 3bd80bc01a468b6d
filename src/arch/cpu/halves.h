// float16 by F16C's instructions, which compilers do not choose for a loop by themselves.
#pragma once

#ifdef __F16C__
#include <immintrin.h>

#include "base/element.h"

namespace softfuse::cpu {

inline constexpr int kHalfLanes = 8;

// From any address.
SOFTFUSE_INLINE __m256 load_halves(const std::byte* halves) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(halves)));
}

SOFTFUSE_INLINE void store_halves(std::byte* halves, __m256 values) {
  _mm_storeu_si128(reinterpret_cast<__m128i_u*>(halves),
                   _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace softfuse::cpu
#endif
