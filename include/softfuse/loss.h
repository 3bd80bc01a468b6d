// Cross-entropy of a linear layer, without its logits. docs/loss.md has the formula and the limits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "softfuse/context.h"
#include "softfuse/export.h"
#include "softfuse/tensor.h"

namespace softfuse {

enum class Reduction : uint8_t { kMean, kSum, kNone };

struct WantedGradients {
  bool hidden = false;
  bool weight = false;
  bool bias = false;
};

// Both passes take the same inputs. Below, [tokens] is the shape of targets, less `shift` on its
// last axis.
struct LossInputs {
  Tensor hidden;                 // [..., D]
  Tensor weight;                 // [V, D]
  Tensor targets;                // [...]
  std::optional<Tensor> bias{};  // [V]

  int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  int64_t shift = 0;
  std::optional<double> softcap{};
  double logit_scale = 1;
  double label_smoothing = 0;
  double z_loss = 0;
  std::optional<Tensor> class_weight{};    // [V]
  std::optional<double> divisor{};         // At most one of these two
  std::optional<Tensor> divisor_tensor{};  // One element
  std::optional<double> filter_eps{};
  std::optional<int64_t> max_scratch_bytes{};  // 1 GiB if unset
  std::optional<Backend> backend{};

  bool return_stats = false;
  WantedGradients gradients{};
  // Lets the forward pass leave logits for the backward pass, which then has less to compute
  // again. See `LossMemory`.
  bool may_keep_logits = false;
  // With that, lets the forward pass of a mean or a sum compute most of the gradients too.
  bool may_start_gradients = false;
};

// What a call needs of its caller. Together, `saved_bytes` and the larger workspace stay within
// `max_scratch_bytes`.
struct LossMemory {
  size_t saved_bytes = 0;
  size_t forward_workspace_bytes = 0;
  size_t backward_workspace_bytes = 0;
  // Both passes must then get the same workspace, and nothing else may write to it between them.
  // The backward pass may run again: it notices that the logits are gone.
  bool keeps_logits = false;
  // The same then holds for the weight's gradient, which must be contiguous and 16-byte aligned.
  bool borrows_grad_weight = false;
  // The forward pass then works in both gradients, and only `loss` may have an upstream gradient.
  // Each backward pass needs a forward pass of its own, and gives NaN without one. A forward pass
  // that is given neither gradient computes only its results, with the same bits.
  bool starts_gradients = false;
};

// All are [tokens].
struct LossStats {
  Tensor log_prob;  // float32
  Tensor lse;       // float32
  Tensor entropy;   // float32
  Tensor argmax;    // int64
  // float32. Shards of a vocabulary need it to agree on their argmax.
  std::optional<Tensor> largest_logit{};
  std::optional<Tensor> lse_residual{};  // What rounding took from the lse
};

struct LossOutputs {
  Tensor loss;   // float32: [tokens] for Reduction::kNone, or else []
  Tensor saved;  // uint8 [saved_bytes], contiguous and 8-byte aligned. The backward pass reads it.
  std::optional<LossStats> stats{};     // Exactly if `return_stats`
  std::optional<Tensor> grad_weight{};  // Exactly if `borrows_grad_weight`
  std::optional<Tensor> grad_hidden{};  // Exactly if `starts_gradients`, and it is wanted
};

// The gradients of the forward pass's results, in any float type. One that is unset is 0.
struct LossUpstream {
  Tensor saved;
  std::optional<Tensor> loss{};
  std::optional<Tensor> log_prob{};
  std::optional<Tensor> lse{};
  std::optional<Tensor> entropy{};  // Only with `return_stats`
};

// Exactly those that are wanted, each with its input's shape and type.
struct LossGradients {
  std::optional<Tensor> hidden{};
  std::optional<Tensor> weight{};
  std::optional<Tensor> bias{};
};

// [tokens].
SOFTFUSE_API Dims token_shape(const LossInputs& inputs);

SOFTFUSE_API void linear_cross_entropy(const LossInputs& inputs, const LossOutputs& outputs,
                                       const Context& context = {});
SOFTFUSE_API void linear_cross_entropy_backward(const LossInputs& inputs,
                                                const LossUpstream& upstream,
                                                const LossGradients& gradients,
                                                const Context& context = {});

// These check the inputs and run nothing. The workspace is enough for either pass.
SOFTFUSE_API LossMemory memory_for(const LossInputs& inputs);
SOFTFUSE_API size_t workspace_bytes(const LossInputs& inputs);
SOFTFUSE_API Explanation explain(const LossInputs& inputs);

}  // namespace softfuse
