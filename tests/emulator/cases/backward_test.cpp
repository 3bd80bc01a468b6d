// Every backward kernel in the table of portable ones, and the small kernels before and after them.
#include <gtest/gtest.h>

#include <algorithm>

#include "arch/sm80/attention_backward/params.h"
#include "base/errors.h"
#include "cases/attention_inputs.h"

namespace softfuse::emulator {
namespace {

using backward::sm80::GradientSet;
using backward::sm80::kVariants;
using backward::sm80::kWideVariant;
using backward::sm80::Shape;
using cuda::Scores;

// The kernels of one call: one for all three gradients, or one for dQ and one for dK and dV.
struct BackwardKernels {
  std::vector<GradientSet> gradient_sets() const {
    if (is_fused) return {GradientSet::kBoth};
    // Another row may have the kernel for dQ.
    if (!has_kernel(row, GradientSet::kQueries)) return {GradientSet::kKeys};
    return {GradientSet::kQueries, GradientSet::kKeys};
  }
  Shape shape(GradientSet set) const { return backward::sm80::shape_of(row, set, scores); }
  int head_dim() const { return shape(GradientSet::kKeys).row_bytes / 2; }

  // The general kernels get rows that they must pad.
  HeadDims head_dims() const {
    return row == kWideVariant
               ? wide_head_dims(arithmetic)
               : HeadDims{head_dim(), head_dim() - (scores == Scores::kGeneral ? 8 : 0)};
  }

  std::string name() const {
    return text(softfuse::name(arithmetic), '_',
                row == kWideVariant ? "wide" : text('d', head_dim()), cuda::suffix(scores));
  }

  void expect_they_ran(const Explanation& explanation) const {
    EXPECT_EQ(explanation.kernel, text("attention_backward_", mma::kBackend, '_', name()));
    for (const GradientSet set : gradient_sets()) {
      EXPECT_TRUE(has_launched(shape(set).warps, shape(set).footprint(set)));
    }
  }

  bool fits(const Hardware& gpu) const {
    return std::ranges::all_of(gradient_sets(), [&](GradientSet set) {
      return shape(set).footprint(set).least_bytes() <= gpu.shared.cta_bytes;
    });
  }

  // On the others, the plan takes another row.
  std::vector<Hardware> gpus_that_fit() const {
    std::vector<Hardware> gpus = kEveryGpu;
    const BackwardKernels earlier{max(row - 1, 0), arithmetic, scores, is_fused};
    const bool has_rival = row > 0 && earlier.head_dim() == head_dim();
    std::erase_if(
        gpus, [&](const Hardware& gpu) { return !fits(gpu) || (has_rival && earlier.fits(gpu)); });
    return gpus;
  }

  int row;
  Arithmetic arithmetic;
  Scores scores;
  bool is_fused;
};

std::vector<BackwardKernels> every_kernel() {
  using enum Arithmetic;
  std::vector<BackwardKernels> kernels;
  for (int row = 0; row < std::ssize(kVariants); ++row) {
    for (const Arithmetic arithmetic : {kBFloat16, kFloat16, kTf32, kFp32}) {
      for (const Scores scores : {Scores::kPlain, Scores::kMasked, Scores::kGeneral}) {
        if (kVariants[row].local_bytes.leanest_for(scores) != scores) continue;
        if (arithmetic > kFloat16 && (row != kWideVariant || scores != Scores::kGeneral)) continue;
        kernels.push_back({row, arithmetic, scores, /*is_fused=*/false});
        if (has_kernel(row, GradientSet::kBoth))
          kernels.push_back({row, arithmetic, scores, /*is_fused=*/true});
      }
    }
  }
  return kernels;
}

Explanation run_both_passes(Tensors& tensors, const AttentionInputs& forward,
                            bool is_deterministic) {
  const AttentionOutputs outputs = run_forward(tensors, forward);
  const Tensor lse = outputs.lse.value_or(Tensor{});
  const AttentionBackwardInputs inputs{
      .forward = forward,
      .out = outputs.out,
      .lse = lse,
      .grad_out = tensors.normal(outputs.out.dtype, outputs.out.shape),
      .grad_lse = tensors.normal(lse.dtype, lse.shape),
      .wants_bias_gradient = forward.bias && forward.bias->dtype != DType::kBool,
      .deterministic = is_deterministic,
      .lse_residual = outputs.lse_residual};
  AttentionGradients gradients{tensors.output_like("dQ", forward.q),
                               tensors.output_like("dK", forward.k),
                               tensors.output_like("dV", forward.v)};
  if (forward.sinks) gradients.sinks = tensors.output_like("dSinks", *forward.sinks);
  // Where P is large, dS has the whole rounding error of delta, which the other gradients average.
  if (inputs.wants_bias_gradient)
    gradients.bias = tensors.output_like("dBias", *forward.bias, /*slack=*/4);
  attention_backward(inputs, gradients, tensors.workspace(workspace_bytes(inputs)));
  return explain(inputs);
}

std::string name_of(const testing::TestParamInfo<BackwardKernels>& test) {
  const BackwardKernels& kernels = test.param;
  return text("row", kernels.row, '_', kernels.name(),
              kernels.is_fused ? "_fused" : "_dq_then_dkv");
}

class Backward : public testing::TestWithParam<BackwardKernels> {};
INSTANTIATE_TEST_SUITE_P(, Backward, testing::ValuesIn(every_kernel()), name_of);

TEST_P(Backward, Dense) {
  const BackwardKernels& kernels = GetParam();
  const auto call = [&](Tensors& tensors) {
    AttentionInputs inputs =
        dense_inputs(tensors, kernels.arithmetic, kernels.head_dims(), 70, 140);
    add_score_options(tensors, kernels.scores, inputs);
    const Explanation explanation = run_both_passes(tensors, inputs, !kernels.is_fused);
    if (!tensors.are_on_gpu()) return;
    kernels.expect_they_ran(explanation);
  };
  expect_same_as_cpu(kernels.arithmetic, call, kernels.gpus_that_fit());
}

// Float16 stands for both 16-bit types, whose splits are stored alike.
std::vector<BackwardKernels> kernels_to_split() {
  std::vector<BackwardKernels> kernels = every_kernel();
  std::erase_if(kernels, [](const auto& own) { return own.arithmetic == Arithmetic::kBFloat16; });
  return kernels;
}

class BackwardSplits : public Backward {};
INSTANTIATE_TEST_SUITE_P(, BackwardSplits, testing::ValuesIn(kernels_to_split()), name_of);

TEST_P(BackwardSplits, ManyQueriesOverFewKeys) {
  const BackwardKernels& kernels = GetParam();
  const auto call = [&](Tensors& tensors) {
    AttentionInputs inputs =
        dense_inputs(tensors, kernels.arithmetic, kernels.head_dims(), 520, 40);
    inputs.causal = false;
    if (kernels.scores == Scores::kMasked) add_score_options(tensors, kernels.scores, inputs);
    if (kernels.scores == Scores::kGeneral) inputs.bias = tensors.normal(inputs.q.dtype, {520, 40});
    const Explanation explanation = run_both_passes(tensors, inputs, !kernels.is_fused);
    if (!tensors.are_on_gpu()) return;
    kernels.expect_they_ran(explanation);
    EXPECT_NE(explanation.reason.find("keys are split"), std::string::npos) << explanation.reason;
  };
  expect_same_as_cpu(kernels.arithmetic, call, kernels.gpus_that_fit());
}

std::vector<BackwardKernels> kernels_for_tables() {
  std::vector<BackwardKernels> kernels = kernels_to_split();
  std::erase_if(kernels, [](const auto& own) { return own.scores == Scores::kPlain; });
  return kernels;
}

class BackwardTables : public Backward {};
INSTANTIATE_TEST_SUITE_P(, BackwardTables, testing::ValuesIn(kernels_for_tables()), name_of);

TEST_P(BackwardTables, AShortLastBlockOnEitherSide) {
  const BackwardKernels& kernels = GetParam();
  const auto call = [&](Tensors& tensors) {
    AttentionInputs inputs =
        dense_inputs(tensors, kernels.arithmetic, kernels.head_dims(), 70, 140);
    const Tensor states = tensors.indices({1, 0, 1, 0, 1, 1});
    inputs.mask = {Tensor::contiguous(states.data, states.dtype, {1, 1, 2, 3}, states.device)};
    if (kernels.scores == Scores::kGeneral) {
      inputs.softcap = 4;
      inputs.dropout_p = 0.1;
      inputs.dropout_seed = 5;
    }
    const Explanation explanation = run_both_passes(tensors, inputs, !kernels.is_fused);
    if (tensors.are_on_gpu()) kernels.expect_they_ran(explanation);
  };
  expect_same_as_cpu(kernels.arithmetic, call, {kernels.gpus_that_fit().front()});
}

TEST(BackwardEdges, Packed) {
  for (const bool is_deterministic : {false, true}) {
    expect_same_as_cpu(Arithmetic::kFloat16, [&](Tensors& tensors) {
      run_both_passes(tensors, packed_inputs(tensors, Arithmetic::kFloat16, {64, 64}),
                      is_deterministic);
    });
  }
}

TEST(BackwardEdges, SortedTilesUnderABooleanBiasForEachHead) {
  constexpr int kQueries = 70;
  constexpr int kKeys = 2100;
  for (const bool is_deterministic : {false, true}) {
    expect_same_as_cpu(Arithmetic::kFloat16, [&](Tensors& tensors) {
      AttentionInputs inputs =
          dense_inputs(tensors, Arithmetic::kFloat16, {16, 16}, kQueries, kKeys);
      const Tensor keep = tensors.poisoned(DType::kBool, {kHeads, kQueries, kKeys});
      for (int i = 0; i < kHeads * kQueries * kKeys; ++i) {
        static_cast<bool*>(keep.data)[i] = std::abs(i % kKeys - 14 * (i / kKeys)) < 90;
      }
      inputs.bias = keep;
      run_both_passes(tensors, inputs, is_deterministic);
    });
  }
}

TEST(BackwardEdges, BiasThatAllKeysShare) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    AttentionInputs inputs = dense_inputs(tensors, Arithmetic::kFloat16, {64, 64});
    inputs.bias = tensors.normal(DType::kFloat16, {inputs.q.shape[1], 1});
    run_both_passes(tensors, inputs, false);
  });
}

TEST(BackwardEdges, RowsThatAreNotAligned) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    run_both_passes(tensors, dense_inputs(tensors, Arithmetic::kFloat16, {21, 13}), false);
  });
}

}  // namespace
}  // namespace softfuse::emulator
