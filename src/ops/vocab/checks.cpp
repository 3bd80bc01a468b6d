#include "ops/vocab/checks.h"

#include <algorithm>
#include <span>

#include "base/outputs.h"

namespace softfuse::vocab {
namespace {

constexpr int64_t kMaxHiddenSize = 1 << 16;
constexpr int64_t kMaxVocabSize = 1 << 24;
constexpr int64_t kDefaultScratchBytes = 1 << 30;

Dims leading(const Dims& dims) { return Dims(std::span(dims.begin(), dims.end() - 1)); }

// It stops short of overflowing.
int64_t count_of(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    count = std::min(count * std::min(size, kMaxTokens + 1), kMaxTokens + 1);
  }
  return count;
}

// The rows of a tensor whose leading axes have `shape`, from `first` on the last of those. If the
// tensor has no further axis, a row is one value.
Rows rows_of(const Tensor& tensor, const Dims& shape, int64_t first = 0) {
  const int element_bytes = size_of(tensor.dtype);
  Rows rows{{{static_cast<std::byte*>(tensor.data), {element_bytes}, tensor.dtype}}};
  if (count_of(shape) == 0) return rows;
  if (tensor.shape.rank() > shape.rank() && tensor.shape[-1] > 1) {
    rows.first.width = static_cast<int>(tensor.shape[-1]);
    rows.first.stride_bytes[0] *= tensor.strides[-1];
  }
  if (first > 0) rows.first.data += first * tensor.strides[shape.rank() - 1] * element_bytes;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    const int64_t stride = tensor.strides[axis] * element_bytes;
    const int last = rows.axes - 1;
    if (rows.sizes[last] == 1) {
      rows.stride_bytes[last] = stride;
    } else if (stride != rows.sizes[last] * rows.stride_bytes[last]) {
      rows.sizes[rows.axes] = 1;
      rows.stride_bytes[rows.axes++] = stride;
    }
    rows.sizes[rows.axes - 1] *= static_cast<int>(shape[axis]);
  }
  return rows;
}

View<1> check_per_id(const char* name, const std::optional<Tensor>& tensor, const Argument& weight,
                     std::initializer_list<DType> types) {
  if (!tensor) return {};
  const Argument argument(name, *tensor);
  return argument.has_type(types).is_beside(weight).has_shape({weight->shape[0]}, "[V]").view<1>();
}

void check_formula(const LossInputs& inputs, Problem& problem) {
  LogitRule& rule = problem.rule;
  rule.has_bias = inputs.bias.has_value();
  rule.scale = check_finite("logit_scale", inputs.logit_scale);
  if (inputs.softcap) {
    rule.softcap = check_softcap(*inputs.softcap);
    rule.scale_over_softcap = ratio_as_float(inputs.logit_scale, *inputs.softcap);
    rule.inverse_softcap = ratio_as_float(1, *inputs.softcap);
  }
  require(0 <= inputs.label_smoothing && inputs.label_smoothing <= 1, "label_smoothing is ",
          inputs.label_smoothing, "; it must be from 0 to 1");
  require(0 <= inputs.z_loss && inputs.z_loss <= FLT_MAX, "z_loss is ", inputs.z_loss,
          "; it must be finite and not negative");
  require(inputs.reduction <= Reduction::kNone, "reduction is not one of mean, sum and none");
  problem.smoothing = inputs.label_smoothing;
  problem.z_loss = inputs.z_loss;
  problem.reduction = inputs.reduction;
  problem.ignore_index = inputs.ignore_index;
}

void check_divisor(const LossInputs& inputs, const Argument& hidden, Problem& problem) {
  if (!inputs.divisor && !inputs.divisor_tensor) return;
  require(inputs.reduction == Reduction::kMean,
          "divisor is given, but reduction is not \"mean\"; it replaces the mean's denominator");
  require(!inputs.divisor || !inputs.divisor_tensor,
          "divisor and divisor_tensor are both given; give one of them");
  if (inputs.divisor) {
    // With every token ignored, a count of tokens is 0.
    require(0 <= *inputs.divisor && *inputs.divisor <= DBL_MAX, "divisor is ", *inputs.divisor,
            "; it must be finite and not negative");
    problem.has_divisor = true;
    problem.divisor = *inputs.divisor;
    return;
  }
  const Argument divisor("divisor", *inputs.divisor_tensor);
  divisor
      .has_type({DType::kInt32, DType::kInt64, DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                 DType::kFloat64})
      .is_beside(hidden);
  require(count_of(divisor->shape) == 1, "divisor has shape ", divisor->shape,
          "; it must have one element");
  problem.divisor_tensor = rows_of(*inputs.divisor_tensor, divisor->shape).first;
}

void check_method(const LossInputs& inputs, Problem& problem) {
  const double eps = inputs.filter_eps.value_or(0);
  require(0 <= eps && eps <= 0.5, "filter_eps is ", eps, "; it must be from 0 to 0.5, or left out");
  const int64_t limit = inputs.max_scratch_bytes.value_or(kDefaultScratchBytes);
  require(limit >= 0, "max_scratch_bytes is ", limit, "; it must not be negative");
  require(inputs.bias || !inputs.gradients.bias,
          "the bias's gradient is wanted, but no bias is given");
  problem.filter_eps = eps == 0 ? 0 : std::max(static_cast<float>(eps), FLT_MIN);
  problem.scratch_limit = limit;
  problem.wants_stats = inputs.return_stats;
  problem.wanted = inputs.gradients;
  problem.may_keep_logits = inputs.may_keep_logits;
}

Outputs outputs_beside(const LossInputs& inputs) {
  return Outputs({{"hidden", inputs.hidden},
                  {"weight", inputs.weight},
                  {"targets", inputs.targets},
                  {"bias", inputs.bias},
                  {"class_weight", inputs.class_weight},
                  {"divisor", inputs.divisor_tensor}});
}

void check_presence(const char* name, bool is_given, const char* condition, bool holds) {
  require(is_given == holds, name, is_given ? " is given" : " is missing",
          "; it must be given exactly if ", condition);
}

std::byte* bytes_of(const char* name, const Tensor& tensor, int alignment) {
  const Rows rows = rows_of(tensor, tensor.shape.rank() == 1 ? Dims{} : Dims{tensor.shape[0]});
  const int64_t row_bytes = tensor.shape[-1] * size_of(tensor.dtype);
  require(rows.first.rows_aligned_to(alignment) &&
              (rows.sizes[0] == 1 || rows.stride_bytes[0] == row_bytes),
          name, " starts at ", tensor.data, " and has strides ", tensor.strides,
          "; it must be contiguous and aligned to ", alignment, " bytes");
  return rows.first.data;
}

Dims saved_shape(const LossMemory& needs) { return {static_cast<int64_t>(needs.saved_bytes)}; }

}  // namespace

Problem check_inputs(const LossInputs& inputs) {
  const Argument hidden("hidden", inputs.hidden);
  const Argument weight("weight", inputs.weight);
  const Argument targets("targets", inputs.targets);
  hidden.has_type(kOperandTypes);
  if (hidden.rank() == 0) hidden.has_rank(1, "[..., D]");
  require(!weight.is_empty(), "weight has shape ", weight->shape,
          "; it must not be empty. If it is a shard, gather it first");
  weight.has_type_of(hidden).is_beside(hidden).has_rank(2, "[V, D]");
  weight.has_shape({weight->shape[0], hidden->shape[-1]}, "[V, D]");
  targets.has_type(kIndexTypes)
      .is_beside(hidden)
      .has_shape(leading(hidden->shape), "hidden's [...]");
  require(count_of(targets->shape) <= kMaxTokens, "targets has shape ", targets->shape,
          "; the limit for a call is ", kMaxTokens, " tokens");
  require(inputs.shift >= 0, "shift is ", inputs.shift, "; it must not be negative");
  require(inputs.shift == 0 || targets.rank() > 0, "shift is ", inputs.shift,
          ", but targets has no axis to shift along");

  const Dims tokens = token_shape(inputs);
  Problem problem;
  problem.positions = static_cast<int>(count_of(tokens));
  problem.vocab_size = weight.count(0, "vocabulary", 1, kMaxVocabSize);
  problem.hidden_size = weight.count(1, "hidden size", 1, kMaxHiddenSize);
  problem.hidden = rows_of(inputs.hidden, tokens);
  problem.weight = rows_of(inputs.weight, {problem.vocab_size});
  problem.targets = rows_of(inputs.targets, tokens, inputs.shift);
  problem.bias = check_per_id("bias", inputs.bias, weight, kOperandTypes);
  problem.class_weight = check_per_id("class_weight", inputs.class_weight, weight, kFloatTypes);
  check_formula(inputs, problem);
  check_divisor(inputs, hidden, problem);
  check_method(inputs, problem);
  return problem;
}

Results check_outputs(const LossInputs& inputs, const LossOutputs& outputs, const LossMemory& needs,
                      Memory& memory) {
  Outputs all = outputs_beside(inputs);
  const Dims tokens = token_shape(inputs);
  const auto per_token = [&](const char* name, const Tensor& tensor, DType dtype) {
    return rows_of(all.write(name, tensor, dtype, tokens, "[tokens]"), tokens);
  };
  Results results;
  results.loss =
      inputs.reduction == Reduction::kNone
          ? per_token("loss", outputs.loss, DType::kFloat32)
          : rows_of(all.write("loss", outputs.loss, DType::kFloat32, {}, "a scalar"), {});
  check_presence("stats", outputs.stats.has_value(), "return_stats", inputs.return_stats);
  if (outputs.stats) {
    results.log_prob = per_token("log_prob", outputs.stats->log_prob, DType::kFloat32);
    results.lse = per_token("lse", outputs.stats->lse, DType::kFloat32);
    results.entropy = per_token("entropy", outputs.stats->entropy, DType::kFloat32);
    results.argmax = per_token("argmax", outputs.stats->argmax, DType::kInt64);
    if (const auto& largest = outputs.stats->largest_logit) {
      results.largest_logit = per_token("largest_logit", *largest, DType::kFloat32);
    }
    if (const auto& residual = outputs.stats->lse_residual) {
      results.lse_residual = per_token("lse_residual", *residual, DType::kFloat32);
    }
  }
  all.write("saved", outputs.saved, DType::kUInt8, saved_shape(needs), "[saved_bytes]");
  memory.saved = bytes_of("saved", outputs.saved, alignof(double));
  check_presence("grad_weight", outputs.grad_weight.has_value(), "borrows_grad_weight",
                 needs.borrows_grad_weight);
  if (outputs.grad_weight) {
    all.write("grad_weight", *outputs.grad_weight, inputs.weight.dtype, inputs.weight.shape,
              "[V, D]");
    memory.borrowed = bytes_of("grad_weight", *outputs.grad_weight, 16);
  }
  return results;
}

Upstream check_upstream(const LossInputs& inputs, const LossUpstream& upstream,
                        const LossMemory& needs, Memory& memory) {
  const Argument hidden("hidden", inputs.hidden);
  Argument("saved", upstream.saved)
      .has_type({DType::kUInt8})
      .is_beside(hidden)
      .has_shape(saved_shape(needs), "[saved_bytes]");
  memory.saved = bytes_of("saved", upstream.saved, alignof(double));

  const auto gradient = [&](const char* name, const std::optional<Tensor>& tensor,
                            const Dims& shape) {
    if (!tensor) return Rows{};
    Argument(name, *tensor)
        .has_type(kFloatTypes)
        .is_beside(hidden)
        .has_shape(shape, "its result's");
    return rows_of(*tensor, shape);
  };
  require(inputs.return_stats || !upstream.entropy, "grad_entropy is given; it needs return_stats");
  const Dims tokens = token_shape(inputs);
  return {
      gradient("grad_loss", upstream.loss, inputs.reduction == Reduction::kNone ? tokens : Dims{}),
      gradient("grad_log_prob", upstream.log_prob, tokens),
      gradient("grad_lse", upstream.lse, tokens),
      gradient("grad_entropy", upstream.entropy, tokens)};
}

Gradients check_gradients(const LossInputs& inputs, const LossUpstream& upstream,
                          const LossGradients& gradients, const LossMemory& needs, Memory& memory) {
  Outputs all = outputs_beside(inputs);
  all.read({{"saved", upstream.saved},
            {"grad_loss", upstream.loss},
            {"grad_log_prob", upstream.log_prob},
            {"grad_lse", upstream.lse},
            {"grad_entropy", upstream.entropy}});
  const auto rows = [&](const char* name, const std::optional<Tensor>& gradient, bool is_wanted,
                        const std::optional<Tensor>& like, const Dims& shape) {
    check_presence(name, gradient.has_value(), "that gradient is wanted", is_wanted);
    if (!gradient) return Rows{};
    return rows_of(all.write(name, *gradient, like->dtype, like->shape, "its input's"), shape);
  };
  const Dims tokens = token_shape(inputs);
  const Dims vocab_size{inputs.weight.shape[0]};
  const WantedGradients& wanted = inputs.gradients;
  Gradients checked;
  checked.hidden = rows("grad_hidden", gradients.hidden, wanted.hidden, inputs.hidden, tokens);
  checked.weight = rows("grad_weight", gradients.weight, wanted.weight, inputs.weight, vocab_size);
  checked.bias = rows("grad_bias", gradients.bias, wanted.bias, inputs.bias, vocab_size);
  if (wanted.hidden && inputs.shift > 0) {
    Dims rest = inputs.targets.shape;
    rest[-1] -= tokens[-1];
    checked.shifted_off = rows_of(*gradients.hidden, rest, tokens[-1]);
    checked.shifted_off_count = static_cast<int>(count_of(rest));
  }
  if (needs.borrows_grad_weight) memory.borrowed = bytes_of("grad_weight", *gradients.weight, 16);
  return checked;
}

}  // namespace softfuse::vocab
