// From the loss's arguments to checked views.
#pragma once

#include "ops/vocab/problem.h"

namespace softfuse::vocab {

Problem check_inputs(const LossInputs& inputs);

// These take checked inputs. They fill in `memory`, but for its workspace.
Results check_outputs(const LossInputs& inputs, const LossOutputs& outputs, const LossMemory& needs,
                      Memory& memory);
Upstream check_upstream(const LossInputs& inputs, const LossUpstream& upstream,
                        const LossMemory& needs, Memory& memory);
Gradients check_gradients(const LossInputs& inputs, const LossUpstream& upstream,
                          const LossGradients& gradients, const LossMemory& needs, Memory& memory);

}  // namespace softfuse::vocab
