#include "ops/vocab/checks/common.h"

#include <algorithm>
#include <span>

namespace softfuse::vocab {
namespace {

constexpr int64_t kMaxHiddenSize = 1 << 16;
constexpr int64_t kMaxVocabSize = 1 << 24;
constexpr int64_t kDefaultScratchBytes = 1 << 30;

struct HeadNames {
  const char *hidden, *weight, *bias, *softcap, *logit_scale;
};

HeadNames names_of(const HeadArguments& head) {
  if (!head.is_teacher) return {"hidden", "weight", "bias", "softcap", "logit_scale"};
  return {"teacher_hidden", "teacher_weight", "teacher_bias", "teacher_softcap",
          "teacher_logit_scale"};
}

LogitRule check_rule(const HeadArguments& head, double temperature) {
  const HeadNames names = names_of(head);
  LogitRule rule{.has_bias = head.bias.has_value()};
  check_finite(names.logit_scale, head.logit_scale);
  rule.scale = check_finite("a logit scale over temperature", head.logit_scale / temperature);
  if (!head.softcap) return rule;
  check_softcap(*head.softcap, names.softcap);
  rule.softcap = check_softcap(*head.softcap / temperature, "a softcap over temperature");
  rule.scale_over_softcap = ratio_as_float(head.logit_scale, *head.softcap);
  rule.inverse_softcap = ratio_as_float(temperature, *head.softcap);
  return rule;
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

}  // namespace

Dims leading(const Dims& dims) { return Dims(std::span(dims.begin(), dims.end() - 1)); }

int64_t count_of(const Dims& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    count = std::min(count * std::min(size, kMaxTokens + 1), kMaxTokens + 1);
  }
  return count;
}

Rows rows_of(const Tensor& tensor, const Dims& shape, int64_t first) {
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

void check_presence(const char* name, bool is_given, const char* condition, bool holds) {
  require(is_given == holds, name, is_given ? " is given" : " is missing",
          "; it must be given exactly if ", condition);
}

void HeadArguments::check_operands() const {
  const Argument states(names_of(*this).hidden, hidden);
  const Argument matrix(names_of(*this).weight, weight);
  states.has_type(kOperandTypes);
  if (states.rank() == 0) states.has_rank(1, "[..., D]");
  require(!matrix.is_empty(), matrix.name(), " has shape ", weight.shape,
          "; it must not be empty. If it is a shard, gather it first");
  matrix.has_type_of(states).is_beside(states).has_rank(2, "[V, D]");
  matrix.has_shape({weight.shape[0], hidden.shape[-1]}, "[V, D]");
}

Head HeadArguments::check(const Dims& tokens, double temperature) const {
  const Argument matrix(names_of(*this).weight, weight);
  const int vocab_size = matrix.count(0, "vocabulary", 1, kMaxVocabSize);
  return {matrix.count(1, "hidden size", 1, kMaxHiddenSize), rows_of(hidden, tokens),
          rows_of(weight, {vocab_size}),
          check_per_id(names_of(*this).bias, bias, matrix, kOperandTypes),
          check_rule(*this, temperature)};
}

Problem open_problem(const HeadArguments& head, const Dims& tokens, double temperature) {
  require(count_of(leading(head.hidden.shape)) <= kMaxTokens, "hidden has shape ",
          head.hidden.shape, "; the limit for a call is ", kMaxTokens, " tokens");
  Problem problem;
  static_cast<Head&>(problem) = head.check(tokens, temperature);
  problem.positions = static_cast<int>(count_of(tokens));
  problem.vocab_size = static_cast<int>(head.weight.shape[0]);
  return problem;
}

void check_method(std::optional<int64_t> max_scratch_bytes, const WantedGradients& wanted,
                  bool may_keep_logits, Problem& problem) {
  const int64_t limit = max_scratch_bytes.value_or(kDefaultScratchBytes);
  require(limit >= 0, "max_scratch_bytes is ", limit, "; it must not be negative");
  require(problem.rule.has_bias || !wanted.bias,
          "the bias's gradient is wanted, but no bias is given");
  problem.scratch_limit = limit;
  problem.wanted = wanted;
  problem.may_keep_logits = may_keep_logits;
}

void check_reduction(Reduction reduction, std::optional<double> divisor,
                     const std::optional<Tensor>& divisor_tensor, const Tensor& hidden,
                     Problem& problem) {
  require(reduction <= Reduction::kNone, "reduction is not one of mean, sum and none");
  problem.reduction = reduction;
  if (!divisor && !divisor_tensor) return;
  require(reduction == Reduction::kMean,
          "divisor is given, but reduction is not \"mean\"; it replaces the mean's denominator");
  require(!divisor || !divisor_tensor,
          "divisor and divisor_tensor are both given; give one of them");
  if (divisor) {
    // With every token ignored, a count of tokens is 0.
    require(0 <= *divisor && *divisor <= DBL_MAX, "divisor is ", *divisor,
            "; it must be finite and not negative");
    problem.has_divisor = true;
    problem.divisor = *divisor;
    return;
  }
  Argument("divisor", *divisor_tensor)
      .has_type({DType::kInt32, DType::kInt64, DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                 DType::kFloat64})
      .is_beside({"hidden", hidden});
  require(count_of(divisor_tensor->shape) == 1, "divisor has shape ", divisor_tensor->shape,
          "; it must have one element");
  problem.divisor_tensor = rows_of(*divisor_tensor, divisor_tensor->shape).first;
}

Rows PassTensors::result(NamedTensor given, DType dtype) {
  if (given.tensor == nullptr) return {};
  return rows_of(all_.write(given.name, *given.tensor, dtype, tokens_, "[tokens]"), tokens_);
}

Rows PassTensors::result(NamedTensor given, const Dims& shape, const char* axes) {
  return rows_of(all_.write(given.name, *given.tensor, DType::kFloat32, shape, axes),
                 shape.rank() == 0 ? shape : tokens_);
}

Rows PassTensors::loss(const Tensor& given, Reduction reduction) {
  return reduction == Reduction::kNone ? result({"loss", given})
                                       : result({"loss", given}, {}, "a scalar");
}

Gradients PassTensors::lend(const Tensor& saved, const HeadArguments& head,
                            const WantedGradients& wanted, const LossGradients& lent) {
  all_.write("saved", saved, DType::kUInt8, saved_shape(), "[saved_bytes]");
  memory_.saved = bytes_of("saved", saved, alignof(double));
  if (needs_.starts_gradients && !lent.hidden && !lent.weight) return {};
  check_presence("grad_hidden", lent.hidden.has_value(), "starts_gradients, and it is wanted",
                 needs_.starts_gradients && wanted.hidden);
  check_presence("grad_weight", lent.weight.has_value(), "borrows_grad_weight",
                 needs_.borrows_grad_weight);
  return gradients(head, {lent.hidden.has_value(), lent.weight.has_value()}, lent);
}

void PassTensors::read_saved(const Tensor& saved) {
  Argument("saved", saved)
      .has_type({DType::kUInt8})
      .is_beside({"hidden", hidden_})
      .has_shape(saved_shape(), "[saved_bytes]");
  memory_.saved = bytes_of("saved", saved, alignof(double));
  all_.read({{"saved", saved}});
}

Rows PassTensors::upstream(NamedTensor given, const Dims& shape,
                           std::initializer_list<DType> types) {
  if (given.tensor == nullptr) return {};
  Argument(given.name, *given.tensor)
      .has_type(types)
      .is_beside({"hidden", hidden_})
      .has_shape(shape, "its result's");
  all_.read({given});
  return rows_of(*given.tensor, shape.rank() == 0 ? shape : tokens_);
}

Gradients PassTensors::gradients(const HeadArguments& head, const WantedGradients& wanted,
                                 const LossGradients& given) {
  const auto rows = [&](const char* name, const std::optional<Tensor>& gradient, bool is_wanted,
                        const std::optional<Tensor>& like, const Dims& shape) {
    check_presence(name, gradient.has_value(), "that gradient is wanted", is_wanted);
    if (!gradient) return Rows{};
    return rows_of(all_.write(name, *gradient, like->dtype, like->shape, "its input's"), shape);
  };
  const Dims vocab_size{head.weight.shape[0]};
  Gradients checked;
  checked.hidden = rows("grad_hidden", given.hidden, wanted.hidden, head.hidden, tokens_);
  checked.weight = rows("grad_weight", given.weight, wanted.weight, head.weight, vocab_size);
  checked.bias = rows("grad_bias", given.bias, wanted.bias, head.bias, vocab_size);
  if (needs_.borrows_grad_weight) memory_.borrowed = bytes_of("grad_weight", *given.weight, 16);
  return checked;
}

}  // namespace softfuse::vocab
