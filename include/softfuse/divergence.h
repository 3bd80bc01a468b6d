// The divergence between a student's and a teacher's softmax, without their logits.
// docs/post-training.md has the formulas.
#pragma once

#include "softfuse/loss.h"

namespace softfuse {

// Both passes take the same inputs. Those that `LossInputs` has too mean the same here.
struct DivergenceInputs {
  Tensor hidden;                         // [..., D]
  Tensor weight;                         // [V, D]
  Tensor teacher_hidden;                 // [..., Dt]
  Tensor teacher_weight;                 // [V, Dt]
  std::optional<Tensor> bias{};          // [V]
  std::optional<Tensor> teacher_bias{};  // [V]
  std::optional<Tensor> keep{};          // bool [...]

  double beta = 0;  // 0 for KL(teacher, student), 1 for the reverse, and JSD between them
  double temperature = 1;
  std::optional<double> softcap{};
  double logit_scale = 1;
  std::optional<double> teacher_softcap{};
  double teacher_logit_scale = 1;
  Reduction reduction = Reduction::kMean;
  std::optional<double> divisor{};
  std::optional<Tensor> divisor_tensor{};
  std::optional<int64_t> max_scratch_bytes{};
  std::optional<Backend> backend{};

  bool return_entropy = false;
  WantedGradients gradients{};  // The student's
  bool may_keep_logits = false;
  bool may_start_gradients = false;
};

struct DivergenceOutputs {
  Tensor loss;                          // float32: [...] for Reduction::kNone, or else []
  Tensor saved;                         // As in `LossOutputs`
  std::optional<Tensor> entropy{};      // The student's, float32 [...]. Exactly if `return_entropy`
  std::optional<Tensor> grad_weight{};  // These two as in `LossOutputs`
  std::optional<Tensor> grad_hidden{};
};

// The gradients of the forward pass's results, in any float type. One that is unset is 0.
struct DivergenceUpstream {
  Tensor saved;
  std::optional<Tensor> loss{};
  std::optional<Tensor> entropy{};  // Only with `return_entropy`
};

// [...].
SOFTFUSE_API Dims token_shape(const DivergenceInputs& inputs);

SOFTFUSE_API void linear_kl_divergence(const DivergenceInputs& inputs,
                                       const DivergenceOutputs& outputs,
                                       const Context& context = {});
SOFTFUSE_API void linear_kl_divergence_backward(const DivergenceInputs& inputs,
                                                const DivergenceUpstream& upstream,
                                                const LossGradients& gradients,
                                                const Context& context = {});

// These check the inputs and run nothing. The workspace is enough for either pass.
SOFTFUSE_API LossMemory memory_for(const DivergenceInputs& inputs);
SOFTFUSE_API size_t workspace_bytes(const DivergenceInputs& inputs);
SOFTFUSE_API Explanation explain(const DivergenceInputs& inputs);

}  // namespace softfuse
