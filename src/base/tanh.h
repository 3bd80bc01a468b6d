// A tanh that keeps float32's accuracy, which the GPU's instruction does not.
#pragma once

#include "base/portable.h"

namespace softfuse {

// `decay` is exp(-2 |x|). A value is a float or a vector of floats.
template <class Value>
SOFTFUSE_INLINE Value tanh_from_decay(Value x, Value decay) {
  const Value size = (1.0F - decay) / (1.0F + decay);
  // Near 0 that difference cancels, and a wide softcap would magnify the error.
  const Value square = x * x;
  Value series = square * (62.0F / 2835) - 17.0F / 315;
  series = series * square + 2.0F / 15;
  series = series * square - 1.0F / 3;
  series = series * square + 1.0F;
  return square < 0.09F ? x * series : (x < 0 ? -size : size);
}

SOFTFUSE_INLINE float precise_tanh(float x) { return tanh_from_decay(x, expf(-2 * fabsf(x))); }

}  // namespace softfuse
