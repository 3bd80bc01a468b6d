// What only a C++ caller can do: bring a workspace and threads, and use negative strides.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "api/for_binding.h"
#include "arch/cpu/architecture.h"
#include "helpers/random.h"
#include "ops/attention/backward/pass.h"
#include "ops/attention/checks.h"
#include "ops/attention/plan.h"
#include "softfuse/softfuse.h"

namespace softfuse {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

class Interface : public testing::Test {
 protected:
  static constexpr int64_t kQueries = 21;
  static constexpr int64_t kKeys = 1000;
  static constexpr int64_t kDim = 19;

  Interface() {
    Random random(4);
    for (auto* values : {&q_, &k_, &v_}) {
      std::ranges::generate(*values,
                            [&] { return static_cast<float>(random.between(-99, 99)) / 50; });
    }
  }

  static Tensor rows(std::vector<float>& values) {
    return Tensor::contiguous(values.data(), DType::kFloat32,
                              {1, std::ssize(values) / kDim, 1, kDim});
  }

  std::vector<float> expected() const {
    std::vector<float> out;
    for (int64_t query = 0; query < kQueries; ++query) {
      std::vector<double> accum(kDim);
      double sum = 0;
      for (int64_t key = 0; key < kKeys; ++key) {
        double dot = 0;
        for (int i = 0; i < kDim; ++i) dot += q_[query * kDim + i] * k_[key * kDim + i];
        const double probs = std::exp(dot / std::sqrt(kDim));
        sum += probs;
        for (int i = 0; i < kDim; ++i) accum[i] += probs * v_[key * kDim + i];
      }
      for (const double value : accum) out.push_back(static_cast<float>(value / sum));
    }
    return out;
  }

  // Dirty, and off every alignment.
  Context context_with(size_t bytes) {
    workspace_.assign(bytes + 1, std::byte{0xFF});
    return {&workspace_[1], bytes};
  }

  std::vector<float> q_ = std::vector<float>(kQueries * kDim);
  std::vector<float> k_ = std::vector<float>(kKeys * kDim);
  std::vector<float> v_ = k_;
  std::vector<float> out_ = q_;
  std::vector<std::byte> workspace_;
  AttentionInputs inputs_{rows(q_), rows(k_), rows(v_)};
};

TEST_F(Interface, EveryInstructionSetOfThisProcessorIsRight) {
  const Argument q("q", inputs_.q);
  AttentionProblem problem = check_operands(q, {"k", inputs_.k}, "", {"v", inputs_.v}, "", 1);
  problem.batch = {{{}, 1, kQueries}, {{}, 1, kKeys}, {}};
  check_score_options(inputs_, q, problem);
  for (const cpu::Isa isa : {cpu::Isa::kBaseline, cpu::Isa::kAvx2, cpu::Isa::kAvx512}) {
    if (isa > cpu::best_isa()) break;
    std::ranges::fill(out_, kNaN);
    const auto plan = cpu::kAttention.plan(problem, cpu::hardware_with(isa), {});
    const Context context = context_with(plan->workspace.bytes());
    plan->workspace.place(context);
    plan->run(check_results({rows(out_)}, q, kDim, {}), context);
    EXPECT_THAT(out_, Pointwise(FloatNear(1e-6F), expected())) << name(isa);
  }
}

// Out is linear in v, so the sum of v x its gradient is the sum of out x dO.
TEST_F(Interface, GivesGradientsOnEveryInstructionSet) {
  std::vector<float> lse(kQueries);
  const Tensor lse_tensor = Tensor::contiguous(lse.data(), DType::kFloat32, {1, 1, kQueries});
  attention(inputs_, {rows(out_), lse_tensor}, context_with(workspace_bytes(inputs_)));
  const AttentionBackwardInputs inputs{inputs_, rows(out_), lse_tensor, rows(q_)};
  std::vector<float> dq = q_;
  std::vector<float> dk = k_;
  std::vector<float> dv = v_;
  const AttentionGradients gradients{rows(dq), rows(dk), rows(dv)};
  attention_backward(inputs, gradients, context_with(workspace_bytes(inputs)));
  const auto dot = [](const auto& a, const auto& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  EXPECT_NEAR(dot(v_, dv), dot(out_, q_), 1e-4);
  EXPECT_NEAR(dot(q_, dq), dot(k_, dk), 1e-4);

  std::vector<float> residual(kQueries);
  const AttentionOutputs outputs{
      rows(out_), lse_tensor,
      Tensor::contiguous(residual.data(), DType::kFloat32, {1, 1, kQueries})};
  attention(inputs_, outputs, context_with(workspace_bytes(inputs_)));
  backward::CommonParams params;
  params.problem = check_attention(inputs_);
  params.results = check_results(outputs, {"q", inputs_.q}, kDim, {}, /*has_lse_residual=*/true);
  params.upstream.out = params.problem.q;
  const auto view = [](const Tensor& tensor) { return Argument("", tensor).view<4>(); };
  const std::vector<float> first = dk;
  for (const cpu::Isa isa : {cpu::Isa::kBaseline, cpu::Isa::kAvx2, cpu::Isa::kAvx512}) {
    if (isa > cpu::best_isa()) break;
    std::ranges::fill(dk, kNaN);
    const Context context = context_with(workspace_bytes(inputs));
    const auto back_end =
        cpu::kAttentionBackward.plan(params.problem, cpu::hardware_with(isa), context);
    backward::Pass pass(params, params.problem, *back_end);
    pass.memory.place(context);
    pass.run({view(gradients.q), view(gradients.k), view(gradients.v), {}, {}});
    EXPECT_THAT(dk, Pointwise(FloatNear(1e-6F), first)) << name(isa);
  }
}

TEST_F(Interface, SpansAndAPackedMaskKeepWhatAShorterCallSees) {
  constexpr int64_t kKept = 300;
  const auto attend = [&](const AttentionInputs& inputs) {
    std::vector<float> out(q_.size());
    attention(inputs, {rows(out)}, context_with(workspace_bytes(inputs)));
    return out;
  };
  const AttentionInputs whole{rows(q_), rows(k_), rows(v_)};
  AttentionInputs shorter = whole;
  shorter.k.shape[1] = shorter.v.shape[1] = kKept;

  int64_t span[] = {0, kKept};
  AttentionInputs spanned = whole;
  spanned.key_spans = Tensor{span, DType::kInt64, {1, kQueries, 1, 2}, {0, 0, 0, 1}, {}};
  EXPECT_THAT(attend(spanned), Pointwise(FloatNear(1e-6F), attend(shorter)));

  std::vector<uint8_t> keep(kKeys);
  std::fill_n(keep.begin(), kKept, 1);
  const auto columns = ceil_div<int64_t>(kKeys, BlockMask::kSide);
  std::vector<int> blocks(columns);
  std::vector<int64_t> bits(columns * BlockMask::kWords);
  const BlockMask mask{
      .blocks = Tensor::contiguous(blocks.data(), DType::kInt32, {1, 1, 1, columns}),
      .bits = Tensor::contiguous(bits.data(), DType::kInt64, {columns, BlockMask::kWords})};
  pack_mask({keep.data(), DType::kBool, {1, 1, kQueries, kKeys}, {0, 0, 0, 1}, {}}, mask);
  AttentionInputs masked = whole;
  masked.mask = mask;
  EXPECT_THAT(attend(masked), Pointwise(FloatNear(1e-6F), attend(shorter)));
}

TEST_F(Interface, DropoutNeedsASeed) {
  const AttentionInputs inputs{.q = rows(q_), .k = rows(k_), .v = rows(v_), .dropout_p = 0.1};
  EXPECT_THAT([&] { workspace_bytes(inputs); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("dropout_seed")));
}

TEST_F(Interface, GradientsHoldAtHugeScoresWithOrWithoutTheResidual) {
  std::ranges::fill(q_, 2048);
  std::ranges::fill(k_, 2048);
  std::vector<float> statistics(2 * kQueries);
  const auto like_lse = [&](int64_t first) {
    return Tensor::contiguous(&statistics[first], DType::kFloat32, {1, 1, kQueries});
  };
  attention(inputs_, {rows(out_), like_lse(0), like_lse(kQueries)},
            context_with(workspace_bytes(inputs_)));
  std::vector<float> ones(q_.size(), 1);
  for (const bool has_residual : {true, false}) {
    AttentionBackwardInputs inputs{inputs_, rows(out_), like_lse(0), rows(ones)};
    if (has_residual) inputs.lse_residual = like_lse(kQueries);
    std::vector<float> dq = q_;
    std::vector<float> dk = k_;
    std::vector<float> dv = v_;
    attention_backward(inputs, {rows(dq), rows(dk), rows(dv)},
                       context_with(workspace_bytes(inputs)));
    EXPECT_THAT(dv, testing::Each(FloatNear(1.0F * kQueries / kKeys, 1e-7F)));
    EXPECT_EQ(explain(inputs).reason.ends_with("runs again first."), !has_residual);
  }
}

TEST_F(Interface, StridesMayBeNegative) {
  for (Tensor* tensor : {&inputs_.k, &inputs_.v}) {
    tensor->data = static_cast<float*>(tensor->data) + (kKeys - 1) * kDim;
    tensor->strides[1] = -kDim;
  }
  attention(inputs_, {rows(out_)}, context_with(workspace_bytes(inputs_)));
  EXPECT_THAT(out_, Pointwise(FloatNear(1e-6F), expected()));
}

TEST_F(Interface, RefusesValuesOutsideTheirEnums) {
  inputs_.precision = static_cast<Precision>(3);
  EXPECT_THAT([&] { explain(inputs_); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("precision is not one of")));
  inputs_.precision.reset();
  inputs_.backend = static_cast<Backend>(4);
  EXPECT_THAT([&] { explain(inputs_); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("backend is not one of")));
}

TEST(UniformStep, AttendsToTheTokenThatItAppends) {
  constexpr int64_t kStages = 4;
  const auto halves = [](std::vector<BFloat16>& values, const Dims& shape) {
    return Tensor::contiguous(values.data(), DType::kBFloat16, shape);
  };
  std::vector<BFloat16> zero = {BFloat16(0)};
  std::vector<BFloat16> value = {BFloat16(8)};
  std::vector<BFloat16> k_cache(kStages, BFloat16(0));
  std::vector<BFloat16> v_cache(kStages, BFloat16(2));
  std::vector<BFloat16> out = zero;
  UniformStep step;
  step.attention.q = halves(zero, {1, 1, 1});
  step.attention.k_cache = halves(k_cache, {1, kStages, 1, 1});
  step.attention.v_cache = halves(v_cache, {1, kStages, 1, 1});
  step.sequences = 1;
  step.cache_seqlens = 2;
  step.k = halves(zero, {1, 1, 1});
  step.v = halves(value, {1, 1, 1});
  std::vector<std::byte> workspace;
  const auto append_and_attend = [&](const Dims& out_shape) {
    run(step, [&](size_t bytes, Context& context) {
      workspace.resize(bytes);
      context = {workspace.data(), bytes};
      return AttentionOutputs{halves(out, out_shape)};
    });
  };
  EXPECT_THROW(append_and_attend({1, 1}), std::invalid_argument);
  EXPECT_EQ(static_cast<float>(v_cache[2]), 2);
  append_and_attend({1, 1, 1});
  EXPECT_EQ(static_cast<float>(v_cache[2]), 8);
  EXPECT_EQ(static_cast<float>(out[0]), 4);
}

TEST_F(Interface, UsesTheCallersThreads) {
  Context context = context_with(workspace_bytes(inputs_));
  int max_workers = 0;
  context.threads = 2;
  context.thread_pool = [&](int count, const std::function<void()>& worker) {
    max_workers = std::max(max_workers, count);
    while (count-- > 0) worker();
  };
  attention(inputs_, {rows(out_)}, context);
  EXPECT_EQ(max_workers, 2);
  EXPECT_THAT(out_, Pointwise(FloatNear(1e-6F), expected()));
}

TEST_F(Interface, RefusesASmallWorkspace) {
  const Context context = context_with(explain(inputs_).workspace_bytes - 1);
  EXPECT_THAT([&] { attention(inputs_, {rows(out_)}, context); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("this call needs")));
}

TEST_F(Interface, RefusesAnOutputThatIsNotAligned) {
  Tensor out = rows(out_);
  out.data = static_cast<char*>(out.data) + 1;
  EXPECT_THAT([&] { attention(inputs_, {out}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("must be aligned")));
}

TEST_F(Interface, RefusesTensorsThatDescribeNoMemory) {
  const auto expect_refusal = [&](auto spoil, const char* message) {
    AttentionInputs spoiled = inputs_;
    spoil(spoiled.k);
    EXPECT_THAT([&] { explain(spoiled); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(message)));
  };
  expect_refusal([](Tensor& k) { k.data = nullptr; }, "but no data");
  expect_refusal([](Tensor& k) { k.strides = {1}; }, "one stride for each axis");
  expect_refusal([](Tensor& k) { k.shape[1] = -1; }, "no size may be negative");
}

}  // namespace
}  // namespace softfuse
