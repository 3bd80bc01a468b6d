// Paged attention's checks, for a caller that must not write before they have passed.
#pragma once

#include "api/dispatch.h"
#include "api/for_binding.h"

namespace softfuse {

Dispatch check_paged_inputs(const PagedAttentionInputs& inputs,
                            KeyCounts counts = KeyCounts::kLengths);
AttentionResults check_paged_outputs(const PagedAttentionInputs& inputs,
                                     const AttentionOutputs& outputs);

}  // namespace softfuse
