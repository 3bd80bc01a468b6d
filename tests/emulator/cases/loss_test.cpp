// The GEMMs of the loss, with each epilogue and in each format, and the small kernels around them.
#include "softfuse/loss.h"

#include <gtest/gtest.h>

#include "base/errors.h"
#include "cases/compare.h"

namespace softfuse::emulator {
namespace {

// Each has a whole tile and a short one.
constexpr int64_t kTokens = 270;
constexpr int64_t kVocabulary = 300;
constexpr int64_t kHiddenSize = 72;

class Loss : public testing::TestWithParam<Arithmetic> {
 protected:
  static LossInputs plain_inputs(Tensors& tensors) {
    std::vector<int> targets(kTokens);
    for (int64_t token = 0; token < kTokens; ++token)
      targets[token] = static_cast<int>(token * 47 % kVocabulary);
    targets[3] = static_cast<int>(LossInputs{}.ignore_index);
    return {.hidden = tensors.normal(dtype_of(GetParam()), {kTokens, kHiddenSize}),
            .weight = tensors.normal(dtype_of(GetParam()), {kVocabulary, kHiddenSize}, 0.125F),
            .targets = tensors.indices(targets),
            .reduction = Reduction::kNone,
            .gradients = {.hidden = true, .weight = true}};
  }

  static LossStats stats_outputs(Tensors& tensors) {
    return {tensors.output("log_prob", DType::kFloat32, {kTokens}),
            tensors.output("lse", DType::kFloat32, {kTokens}),
            tensors.output("entropy", DType::kFloat32, {kTokens}),
            tensors.output("argmax", DType::kInt64, {kTokens})};
  }

  static void run_both_passes(Tensors& tensors, const LossInputs& inputs) {
    const LossMemory needs = memory_for(inputs);
    EXPECT_EQ(needs.starts_gradients, inputs.may_start_gradients);
    const Context context = tensors.workspace(workspace_bytes(inputs));
    const Dims loss_shape = inputs.reduction == Reduction::kNone ? Dims{kTokens} : Dims{};
    LossGradients gradients{tensors.output_like("dHidden", inputs.hidden),
                            tensors.output_like("dWeight", inputs.weight)};
    if (inputs.bias) gradients.bias = tensors.output_like("dBias", *inputs.bias);

    LossOutputs outputs{tensors.output("loss", DType::kFloat32, loss_shape),
                        tensors.poisoned(DType::kUInt8, {static_cast<int64_t>(needs.saved_bytes)})};
    if (inputs.return_stats) outputs.stats = stats_outputs(tensors);
    if (needs.borrows_grad_weight) outputs.grad_weight = gradients.weight;
    if (needs.starts_gradients) outputs.grad_hidden = gradients.hidden;
    linear_cross_entropy(inputs, outputs, context);

    LossUpstream upstream{outputs.saved, tensors.normal(DType::kFloat32, loss_shape)};
    if (inputs.return_stats) upstream.entropy = tensors.normal(DType::kFloat32, {kTokens});
    linear_cross_entropy_backward(inputs, upstream, gradients, context);

    if (!tensors.are_on_gpu()) return;
    EXPECT_STREQ(name(explain(inputs).backend), mma::kBackend);
    EXPECT_EQ(explain(inputs).kernel, text("loss_", inputs.weight.dtype));
  }

  // `change` turns the plain inputs into the test's own.
  static void check(const std::function<void(Tensors&, LossInputs&)>& change) {
    expect_same_as_cpu(GetParam(), [&](Tensors& tensors) {
      LossInputs inputs = plain_inputs(tensors);
      change(tensors, inputs);
      run_both_passes(tensors, inputs);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, Loss,
                         testing::Values(Arithmetic::kBFloat16, Arithmetic::kFloat16,
                                         Arithmetic::kFp32),
                         [](const auto& test) { return name(test.param); });

TEST_P(Loss, ComputesTheLogitsAgain) {
  check([](Tensors&, LossInputs&) {});
}

TEST_P(Loss, MayKeepTheLogits) {
  check([](Tensors&, LossInputs& inputs) {
    inputs.may_keep_logits = true;
    inputs.reduction = Reduction::kMean;
  });
}

TEST_P(Loss, ConvertsTheKeptLogits) {
  check([](Tensors&, LossInputs& inputs) {
    inputs.may_keep_logits = true;
    inputs.label_smoothing = 0.1;
    inputs.return_stats = true;
  });
}

TEST_P(Loss, HasEveryTerm) {
  check([](Tensors& tensors, LossInputs& inputs) {
    inputs.bias = tensors.normal(inputs.weight.dtype, {kVocabulary});
    inputs.gradients.bias = true;
    inputs.softcap = 8;
    inputs.label_smoothing = 0.1;
    inputs.z_loss = 0.01;
    inputs.return_stats = true;
  });
}

// Three token blocks, so that one both reads and writes the running sums.
TEST_P(Loss, StartsTheGradientsInTheForwardPass) {
  if (GetParam() == Arithmetic::kFp32) GTEST_SKIP() << "planes have no running sums";
  check([](Tensors& tensors, LossInputs& inputs) {
    constexpr int kManyTokens = 600;
    constexpr int kManyIds = 1900;
    std::vector<int> targets(kManyTokens);
    for (int token = 0; token < kManyTokens; ++token) targets[token] = token * 47 % kManyIds;
    inputs.hidden = tensors.normal(inputs.hidden.dtype, {kManyTokens, 32});
    inputs.weight = tensors.normal(inputs.weight.dtype, {kManyIds, 32}, 0.125F);
    inputs.targets = tensors.indices(targets);
    inputs.reduction = Reduction::kSum;
    inputs.may_keep_logits = inputs.may_start_gradients = true;
    inputs.max_scratch_bytes = (tensors.are_on_gpu() ? 2000 : 3400) << 10;
  });
}

// The threshold is so low that nothing that matters is left out.
TEST_P(Loss, SortsForAFilter) {
  check([](Tensors&, LossInputs& inputs) { inputs.filter_eps = 1e-9; });
}

}  // namespace
}  // namespace softfuse::emulator
