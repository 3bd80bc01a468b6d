// From the loss's arguments to checked views.
#pragma once

#include "loss/problem.h"
#include "softfuse/loss.h"

namespace softfuse::loss {

Problem check_inputs(const LossInputs& inputs);

// Raises on a target outside the vocabulary, where the host may read them.
void check_targets(const LossInputs& inputs, const Context& context);

// These take checked inputs. They fill in `memory`, but for its workspace.
Results check_outputs(const LossInputs& inputs, const LossOutputs& outputs, const LossMemory& needs,
                      Memory& memory);
Upstream check_upstream(const LossInputs& inputs, const LossUpstream& upstream,
                        const LossMemory& needs, Memory& memory);
Gradients check_gradients(const LossInputs& inputs, const LossUpstream& upstream,
                          const LossGradients& gradients, const LossMemory& needs, Memory& memory);

}  // namespace softfuse::loss
