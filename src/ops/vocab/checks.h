// From the arguments of an operator on the vocabulary to checked views.
#pragma once

#include "ops/vocab/problem.h"
#include "softfuse/divergence.h"
#include "softfuse/log_probs.h"

namespace softfuse::vocab {

struct BackwardViews {
  Upstream upstream;
  Gradients gradients;
};

Problem check_inputs(const LossInputs& inputs);
Problem check_inputs(const LogProbInputs& inputs);
Problem check_inputs(const DivergenceInputs& inputs);

// These take checked inputs. They fill in `memory`, but for its workspace.
Results check_outputs(const LossInputs& inputs, const LossOutputs& outputs, const LossMemory& needs,
                      Memory& memory);
Results check_outputs(const LogProbInputs& inputs, const LogProbOutputs& outputs,
                      const LossMemory& needs, Memory& memory);
Results check_outputs(const DivergenceInputs& inputs, const DivergenceOutputs& outputs,
                      const LossMemory& needs, Memory& memory);

BackwardViews check_backward(const LossInputs& inputs, const LossUpstream& upstream,
                             const LossGradients& gradients, const LossMemory& needs,
                             Memory& memory);
BackwardViews check_backward(const LogProbInputs& inputs, const LogProbUpstream& upstream,
                             const LossGradients& gradients, const LossMemory& needs,
                             Memory& memory);
BackwardViews check_backward(const DivergenceInputs& inputs, const DivergenceUpstream& upstream,
                             const LossGradients& gradients, const LossMemory& needs,
                             Memory& memory);

}  // namespace softfuse::vocab
