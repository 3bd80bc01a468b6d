// Checks of the options that are numbers.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "base/errors.h"

namespace softfuse {

inline float check_finite(const char* name, double value) {
  require(std::abs(value) <= FLT_MAX, name, " is ", value, "; it must be finite in float32");
  return static_cast<float>(value);
}

// Over a larger cap the scale underflows, once the factors of an FP8 cache have joined it.
inline float check_softcap(double cap) {
  require(1e-20 <= cap && cap <= 1e20, "softcap is ", cap,
          "; it must be positive, from 1e-20 to 1e20, or left out");
  return static_cast<float>(cap);
}

inline float ratio_as_float(double a, double b) {
  return static_cast<float>(std::clamp<double>(a / b, -FLT_MAX, FLT_MAX));
}

}  // namespace softfuse
