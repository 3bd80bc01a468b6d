// The out and lse of attention, which the merge reads and writes too.
#pragma once

#include <vector>

#include "base/view.h"
#include "ops/attention/softmax.h"
#include "softfuse/attention.h"

namespace softfuse {

class Argument;
struct NamedTensor;

struct AttentionResults {
  SOFTFUSE_INLINE void store_lse(SoftmaxState state, int sequence, int head, int token) const {
    if (lse) lse.element<float>(sequence, head, token) = state.lse();
    if (lse_residual) lse_residual.element<float>(sequence, head, token) = state.lse_residual();
  }

  View<4> out;             // [sequence, token, head, column]
  View<3> lse;             // [sequence, head, token]; optional
  View<3> lse_residual{};  // Only beside an lse
};

// Checks that `lse` goes with `out`, in the dense or the packed layout.
View<3> check_lse(const Argument& lse, const Argument& out);

// Checks that `out` has the device and shape of `like`, but for its head dim. Its type is left to
// the caller.
const Argument& check_out(const Argument& out, const Argument& like, int64_t dim);

// The same, and that all can be written, apart from the inputs.
AttentionResults check_results(const AttentionOutputs& outputs, const Argument& like, int64_t dim,
                               std::vector<NamedTensor> inputs, bool has_lse_residual = false);

}  // namespace softfuse
