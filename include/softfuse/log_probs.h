// Log-probabilities of a linear layer, without its logits. docs/post-training.md has the formulas.
#pragma once

#include "softfuse/loss.h"

namespace softfuse {

// Both passes take the same inputs. Those that `LossInputs` has too mean the same here.
struct LogProbInputs {
  Tensor hidden;                 // [..., D]
  Tensor weight;                 // [V, D]
  Tensor ids;                    // [..., K]. Negative ones are unused.
  std::optional<Tensor> bias{};  // [V]

  std::optional<double> softcap{};
  double logit_scale = 1;
  std::optional<int64_t> max_scratch_bytes{};
  std::optional<Backend> backend{};

  bool return_stats = false;
  WantedGradients gradients{};
  bool may_keep_logits = false;
};

// All are [...].
struct LogitStats {
  Tensor argmax;   // int64
  Tensor largest;  // float32
  Tensor mean;     // float32
};

struct LogProbOutputs {
  Tensor log_probs;                      // float32 [..., K]
  Tensor lse;                            // float32 [...]
  Tensor entropy;                        // float32 [...]
  Tensor saved;                          // As in `LossOutputs`
  std::optional<LogitStats> stats{};     // Exactly if `return_stats`
  std::optional<Tensor> grad_weight{};   // Exactly if `borrows_grad_weight`
  std::optional<Tensor> lse_residual{};  // float32 [...]: what rounding took from the lse
};

struct LogProbUpstream {
  Tensor saved;
  // The forward pass's `log_probs`. The backward pass needs them if K is more than 1.
  std::optional<Tensor> result{};
  // The gradients of the forward pass's results, in any float type. One that is unset is 0.
  std::optional<Tensor> log_probs{};
  std::optional<Tensor> lse{};
  std::optional<Tensor> entropy{};
};

// [...].
SOFTFUSE_API Dims token_shape(const LogProbInputs& inputs);

SOFTFUSE_API void linear_log_probs(const LogProbInputs& inputs, const LogProbOutputs& outputs,
                                   const Context& context = {});
SOFTFUSE_API void linear_log_probs_backward(const LogProbInputs& inputs,
                                            const LogProbUpstream& upstream,
                                            const LossGradients& gradients,
                                            const Context& context = {});

// These check the inputs and run nothing. The workspace is enough for either pass.
SOFTFUSE_API LossMemory memory_for(const LogProbInputs& inputs);
SOFTFUSE_API size_t workspace_bytes(const LogProbInputs& inputs);
SOFTFUSE_API Explanation explain(const LogProbInputs& inputs);

}  // namespace softfuse
