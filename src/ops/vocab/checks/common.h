// The checks that the operators on the vocabulary share.
#pragma once

#include "base/outputs.h"
#include "ops/vocab/checks.h"

namespace softfuse::vocab {

// The rows of a tensor whose leading axes have `shape`, from `first` on the last of those. If the
// tensor has no further axis, a row is one value.
Rows rows_of(const Tensor& tensor, const Dims& shape, int64_t first = 0);
// It stops short of overflowing.
int64_t count_of(const Dims& shape);
Dims leading(const Dims& dims);

struct HeadArguments {
  // Of the operands' types and shapes. Nothing else is safe to call before it.
  void check_operands() const;
  // A logit is divided by the temperature last.
  Head check(const Dims& tokens, double temperature = 1) const;

  const Tensor& hidden;
  const Tensor& weight;
  const std::optional<Tensor>& bias;
  std::optional<double> softcap;
  double logit_scale;
  bool is_teacher = false;
};

HeadArguments head_of(const auto& inputs) {
  return {inputs.hidden, inputs.weight, inputs.bias, inputs.softcap, inputs.logit_scale};
}

// A problem with this head, whose operands are checked already, and with nothing else yet.
Problem open_problem(const HeadArguments& head, const Dims& tokens, double temperature = 1);
void check_method(std::optional<int64_t> max_scratch_bytes, const WantedGradients& wanted,
                  bool may_keep_logits, Problem& problem);
void check_reduction(Reduction reduction, std::optional<double> divisor,
                     const std::optional<Tensor>& divisor_tensor, const Tensor& hidden,
                     Problem& problem);
View<1> check_per_id(const char* name, const std::optional<Tensor>& tensor, const Argument& weight,
                     std::initializer_list<DType> types);
void check_presence(const char* name, bool is_given, const char* condition, bool holds);

// The tensors that a pass has beside its inputs. The first input is `hidden`.
class PassTensors {
 public:
  PassTensors(const NamedTensors& inputs, const Dims& tokens, const LossMemory& needs,
              Memory& memory)
      : hidden_(*inputs.front().tensor),
        all_(inputs),
        tokens_(tokens),
        needs_(needs),
        memory_(memory) {}

  // The forward pass's. A result that is not given is null.
  Rows result(NamedTensor given, DType dtype = DType::kFloat32);
  Rows result(NamedTensor given, const Dims& shape, const char* axes);
  Rows loss(const Tensor& given, Reduction reduction);
  Gradients lend(const Tensor& saved, const HeadArguments& head, const WantedGradients& wanted,
                 const LossGradients& lent);

  // The backward pass's, in this order. A gradient that is not given is null.
  void read_saved(const Tensor& saved);
  Rows upstream(NamedTensor given, const Dims& shape,
                std::initializer_list<DType> types = kFloatTypes);
  Gradients gradients(const HeadArguments& head, const WantedGradients& wanted,
                      const LossGradients& given);

 private:
  Dims saved_shape() const { return {static_cast<int64_t>(needs_.saved_bytes)}; }

  const Tensor& hidden_;
  Outputs all_;
  Dims tokens_;
  const LossMemory& needs_;
  Memory& memory_;
};

}  // namespace softfuse::vocab
