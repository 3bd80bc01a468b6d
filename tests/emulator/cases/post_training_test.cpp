// Log-probabilities and divergences: the GEMM that stores logits, and the kernels on whole warps.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cases/compare.h"
#include "softfuse/divergence.h"
#include "softfuse/log_probs.h"

namespace softfuse::emulator {
namespace {

constexpr int64_t kTokens = 270;
constexpr int64_t kHiddenSize = 24;

class PostTraining : public testing::TestWithParam<Arithmetic> {
 protected:
  static Tensor states(Tensors& tensors, int64_t tokens, int64_t width = kHiddenSize) {
    return tensors.normal(dtype_of(GetParam()), {tokens, width});
  }
  static Tensor weight(Tensors& tensors, int64_t vocab_size, int64_t width = kHiddenSize) {
    return tensors.normal(dtype_of(GetParam()), {vocab_size, width}, 0.25F);
  }

  // They repeat, some are unused, and so are all of one token's.
  static Tensor ids(Tensors& tensors, int tokens, int count, int vocab_size) {
    std::vector<int> values;
    for (int token = 0; token < tokens; ++token) {
      for (int place = 0; place < count; ++place) {
        const bool is_unused = token == 3 || place % 7 == 5;
        values.push_back(is_unused ? -1 : (token * 47 + place % 29 * 211) % vocab_size);
      }
    }
    const Tensor flat = tensors.indices(values);
    return Tensor::contiguous(flat.data, flat.dtype, {tokens, count}, flat.device);
  }

  static LossGradients gradients_of(Tensors& tensors, const auto& inputs) {
    LossGradients gradients{tensors.output_like("dHidden", inputs.hidden),
                            tensors.output_like("dWeight", inputs.weight)};
    if (inputs.bias) gradients.bias = tensors.output_like("dBias", *inputs.bias);
    return gradients;
  }

  static Tensor saved_for(Tensors& tensors, const auto& inputs) {
    return tensors.poisoned(DType::kUInt8, {static_cast<int64_t>(memory_for(inputs).saved_bytes)});
  }

  // Each back end has its own least.
  static void bound_scratch(auto& inputs) {
    for (inputs.max_scratch_bytes = 1 << 19;; *inputs.max_scratch_bytes += 1 << 16) {
      try {
        memory_for(inputs);
        return;
      } catch (const std::invalid_argument& error) {
        ASSERT_THAT(error.what(), testing::HasSubstr("needs at least"));
      }
    }
  }

  static void run(Tensors& tensors, LogProbInputs inputs, bool with_entropy, bool is_bounded) {
    inputs.gradients = {true, true, inputs.bias.has_value()};
    inputs.may_keep_logits = true;
    if (is_bounded) bound_scratch(inputs);
    const Dims tokens = token_shape(inputs);
    const auto per_token = [&](const char* name, DType dtype = DType::kFloat32) {
      return tensors.output(name, dtype, tokens);
    };
    const Context context = tensors.workspace(workspace_bytes(inputs));
    const LossGradients gradients = gradients_of(tensors, inputs);
    LogProbOutputs outputs{tensors.output("log_probs", DType::kFloat32, inputs.ids.shape),
                           per_token("lse"), per_token("entropy"), saved_for(tensors, inputs)};
    if (inputs.return_stats)
      outputs.stats = {per_token("argmax", DType::kInt64), per_token("largest"), per_token("mean")};
    if (memory_for(inputs).borrows_grad_weight) outputs.grad_weight = gradients.weight;
    linear_log_probs(inputs, outputs, context);

    LogProbUpstream upstream{outputs.saved, outputs.log_probs,
                             tensors.normal(DType::kFloat32, inputs.ids.shape),
                             tensors.normal(DType::kFloat32, tokens)};
    if (with_entropy) upstream.entropy = tensors.normal(DType::kFloat32, tokens);
    linear_log_probs_backward(inputs, upstream, gradients, context);
  }

  static DivergenceInputs divergence_inputs(Tensors& tensors, int64_t tokens, int64_t vocab_size,
                                            double beta) {
    return {.hidden = states(tensors, tokens),
            .weight = weight(tensors, vocab_size),
            .teacher_hidden = states(tensors, tokens, 72),
            .teacher_weight = weight(tensors, vocab_size, 72),
            .beta = beta,
            .reduction = Reduction::kNone,
            .gradients = {.hidden = true, .weight = true},
            .may_keep_logits = true};
  }

  static void run(Tensors& tensors, const DivergenceInputs& inputs) {
    const Dims tokens = token_shape(inputs);
    const Context context = tensors.workspace(workspace_bytes(inputs));
    const LossGradients gradients = gradients_of(tensors, inputs);
    DivergenceOutputs outputs{tensors.output("loss", DType::kFloat32, tokens),
                              saved_for(tensors, inputs)};
    if (inputs.return_entropy) outputs.entropy = tensors.output("entropy", DType::kFloat32, tokens);
    if (memory_for(inputs).borrows_grad_weight) outputs.grad_weight = gradients.weight;
    linear_kl_divergence(inputs, outputs, context);

    DivergenceUpstream upstream{outputs.saved, tensors.normal(DType::kFloat32, tokens)};
    if (inputs.return_entropy) upstream.entropy = tensors.normal(DType::kFloat32, tokens);
    linear_kl_divergence_backward(inputs, upstream, gradients, context);
  }

  static void check(const std::function<void(Tensors&)>& call) {
    expect_same_as_cpu(GetParam(), call, {kGpus[0]});
  }
};
INSTANTIATE_TEST_SUITE_P(, PostTraining,
                         testing::Values(Arithmetic::kBFloat16, Arithmetic::kFloat16,
                                         Arithmetic::kFp32),
                         [](const auto& test) { return name(test.param); });

TEST_P(PostTraining, OneIdForEachToken) {
  check([](Tensors& tensors) {
    run(tensors, {states(tensors, kTokens), weight(tensors, 300), ids(tensors, kTokens, 1, 300)},
        false, false);
  });
}

TEST_P(PostTraining, RepeatedIdsOverSeveralVocabularyBlocks) {
  check([](Tensors& tensors) {
    run(tensors, {states(tensors, 9), weight(tensors, 3300), ids(tensors, 9, 70, 3300)}, false,
        true);
  });
}

TEST_P(PostTraining, IdsWithEveryOption) {
  check([](Tensors& tensors) {
    run(tensors,
        {.hidden = states(tensors, 40),
         .weight = weight(tensors, 300),
         .ids = ids(tensors, 40, 5, 300),
         .bias = tensors.normal(dtype_of(GetParam()), {300}),
         .softcap = 8,
         .logit_scale = 2,
         .return_stats = true},
        true, false);
  });
}

TEST_P(PostTraining, EachDivergenceOverWholeRows) {
  for (const double beta : {0.0, 0.3, 1.0}) {
    SCOPED_TRACE(beta);
    check([&](Tensors& tensors) {
      run(tensors, divergence_inputs(tensors, beta == 0 ? kTokens : 20, 1100, beta));
    });
  }
}

TEST_P(PostTraining, ADivergenceWithLittleScratchAndEveryOption) {
  check([](Tensors& tensors) {
    DivergenceInputs inputs = divergence_inputs(tensors, kTokens, 300, 0.5);
    inputs.bias = tensors.normal(inputs.weight.dtype, {300});
    inputs.teacher_bias = tensors.normal(DType::kFloat32, {300});
    inputs.gradients.bias = inputs.return_entropy = true;
    inputs.softcap = inputs.teacher_softcap = 8;
    inputs.temperature = 1.5;
    bound_scratch(inputs);
    EXPECT_THAT(explain(inputs).reason, testing::HasSubstr("lack of room for whole rows"));
    run(tensors, inputs);
  });
}

TEST_P(PostTraining, ATeacherEqualToTheStudentGivesExactlyZero) {
  reset_gpu(kGpus[0], 0);
  Tensors tensors(kGpus[0].device);
  DivergenceInputs inputs = divergence_inputs(tensors, 20, 300, 0.5);
  inputs.teacher_hidden = inputs.hidden;
  inputs.teacher_weight = inputs.weight;
  run(tensors, inputs);
  for (const auto& output : tensors.outputs())
    EXPECT_THAT(values_of(output.tensor), testing::Each(0)) << output.name;
}

}  // namespace
}  // namespace softfuse::emulator
