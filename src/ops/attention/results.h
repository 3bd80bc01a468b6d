// The out and lse of attention, which the merge reads and writes too.
#pragma once

#include "base/view.h"
#include "ops/attention/softmax.h"

namespace softfuse {

struct AttentionResults {
  SOFTFUSE_INLINE void store_lse(SoftmaxState state, int sequence, int head, int token) const {
    if (lse) lse.element<float>(sequence, head, token) = state.lse();
    if (lse_residual) lse_residual.element<float>(sequence, head, token) = state.lse_residual();
  }

  View<4> out;             // [sequence, token, head, column]
  View<3> lse;             // [sequence, head, token]; optional
  View<3> lse_residual{};  // Only beside an lse
};

}  // namespace softfuse
