#include "vocab.h"

namespace softfuse::binding {
namespace {

// It is empty if it is not wanted.
Tensor add_per_token(Call& call, const auto& inputs, bool is_wanted = true,
                     DType dtype = DType::kFloat32) {
  return call.add_result(is_wanted ? token_shape(inputs) : Dims{0}, dtype, inputs.hidden.device);
}

Tensor add_loss(Call& call, const auto& inputs) {
  return call.add_result(inputs.reduction == Reduction::kNone ? token_shape(inputs) : Dims{},
                         DType::kFloat32, inputs.hidden.device);
}

struct CrossEntropy : LossInputs {
  LossUpstream grad;

  void bind_inputs(Binder& arg) {
    arg("hidden", hidden);
    arg("weight", weight);
    arg("targets", targets);
    arg("bias", bias);
    arg("class_weight", class_weight);
    arg("divisor", divisor_tensor);
    arg("ignore_index", ignore_index);
    arg("reduction", reduction);
    arg("shift", shift);
    arg("softcap", softcap);
    arg("logit_scale", logit_scale);
    arg("label_smoothing", label_smoothing);
    arg("z_loss", z_loss);
    arg("divisor_number", divisor);
    arg("filter_eps", filter_eps);
    arg("return_stats", return_stats);
  }

  void bind_upstream(Binder& arg) {
    arg("grad_loss", grad.loss);
    arg("grad_log_prob", grad.log_prob);
    arg("grad_lse", grad.lse);
    arg("grad_entropy", grad.entropy);
  }

  LossOutputs add_outputs(Call& call) const {
    const auto stat = [&](DType dtype = DType::kFloat32) {
      return add_per_token(call, *this, return_stats, dtype);
    };
    LossOutputs outputs{add_loss(call, *this), {}};
    const LossStats stats{stat(), stat(), stat(), stat(DType::kInt64), stat(), stat()};
    if (return_stats) outputs.stats = stats;
    return outputs;
  }
};

struct LogProbs : LogProbInputs {
  LogProbUpstream grad;

  void bind_inputs(Binder& arg) {
    arg("hidden", hidden);
    arg("weight", weight);
    arg("ids", ids);
    arg("bias", bias);
    arg("softcap", softcap);
    arg("logit_scale", logit_scale);
    arg("return_stats", return_stats);
  }

  void bind_upstream(Binder& arg) {
    arg("log_probs", grad.result);
    arg("grad_log_probs", grad.log_probs);
    arg("grad_lse", grad.lse);
    arg("grad_entropy", grad.entropy);
  }

  LogProbOutputs add_outputs(Call& call) const {
    const auto stat = [&](DType dtype = DType::kFloat32) {
      return add_per_token(call, *this, return_stats, dtype);
    };
    LogProbOutputs outputs{call.add_result(ids.shape, DType::kFloat32, hidden.device),
                           add_per_token(call, *this),
                           add_per_token(call, *this),
                           {}};
    const LogitStats stats{stat(DType::kInt64), stat(), stat()};
    if (return_stats) outputs.stats = stats;
    outputs.lse_residual = add_per_token(call, *this);
    return outputs;
  }
};

struct Divergence : DivergenceInputs {
  DivergenceUpstream grad;

  void bind_inputs(Binder& arg) {
    arg("hidden", hidden);
    arg("weight", weight);
    arg("teacher_hidden", teacher_hidden);
    arg("teacher_weight", teacher_weight);
    arg("bias", bias);
    arg("teacher_bias", teacher_bias);
    arg("keep", keep);
    arg("divisor", divisor_tensor);
    arg("beta", beta);
    arg("temperature", temperature);
    arg("softcap", softcap);
    arg("logit_scale", logit_scale);
    arg("teacher_softcap", teacher_softcap);
    arg("teacher_logit_scale", teacher_logit_scale);
    arg("reduction", reduction);
    arg("divisor_number", divisor);
    arg("return_entropy", return_entropy);
  }

  void bind_upstream(Binder& arg) {
    arg("grad_loss", grad.loss);
    arg("grad_entropy", grad.entropy);
  }

  DivergenceOutputs add_outputs(Call& call) const {
    DivergenceOutputs outputs{add_loss(call, *this), {}};
    const Tensor entropy = add_per_token(call, *this, return_entropy);
    if (return_entropy) outputs.entropy = entropy;
    return outputs;
  }
};

const VocabOperators<CrossEntropy> kCrossEntropy(
    "linear_cross_entropy",
    "Tensor loss, Tensor log_prob, Tensor lse, Tensor entropy, Tensor argmax, "
    "Tensor largest_logit, Tensor lse_residual");
const VocabOperators<LogProbs> kLogProbs(
    "linear_log_probs",
    "Tensor log_probs, Tensor lse, Tensor entropy, Tensor argmax, Tensor largest_logit, "
    "Tensor mean_logit, Tensor lse_residual");
const VocabOperators<Divergence> kDivergence("linear_kl_divergence", "Tensor loss, Tensor entropy");

}  // namespace
}  // namespace softfuse::binding
