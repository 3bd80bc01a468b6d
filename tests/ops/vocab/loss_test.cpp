// The loss from C++: with lent memory, and on every instruction set.
#include "softfuse/loss.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "arch/cpu/architecture.h"
#include "helpers/random.h"
#include "ops/vocab/back_end.h"
#include "ops/vocab/checks.h"

namespace softfuse {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using testing::ThrowsMessage;

class Loss : public testing::Test {
 protected:
  static constexpr int64_t kTokens = 37;
  static constexpr int64_t kVocab = 3001;
  static constexpr int64_t kHiddenSize = 300;

  Loss() {
    Random random(5);
    for (auto* values : {&hidden_, &weight_}) {
      std::ranges::generate(*values,
                            [&] { return static_cast<float>(random.between(-99, 99)) / 200; });
    }
    std::ranges::generate(targets_, [&] { return random.between(0, kVocab - 1); });
    inputs_.gradients = {.hidden = true, .weight = true};
    for (int64_t token = 0; token < kTokens; ++token) expect_token(token);
  }

  static Tensor rows(std::vector<float>& values) {
    return Tensor::contiguous(values.data(), DType::kFloat32,
                              {std::ssize(values) / kHiddenSize, kHiddenSize});
  }

  // Everything that the passes write starts dirty.
  void provide(const LossMemory& needs) {
    saved_.assign(needs.saved_bytes, std::byte{0xFF});
    workspace_.assign(workspace_bytes(inputs_), std::byte{0xFF});
    for (auto* values : {&grad_hidden_, &grad_weight_}) std::ranges::fill(*values, kNaN);
    const Tensor saved = Tensor::contiguous(saved_.data(), DType::kUInt8, {std::ssize(saved_)});
    outputs_ = {Tensor::contiguous(&loss_, DType::kFloat32, {}), saved};
    if (needs.borrows_grad_weight) outputs_.grad_weight = rows(grad_weight_);
    upstream_ = {saved, Tensor::contiguous(&one_, DType::kFloat32, {})};
    context_ = {workspace_.data(), workspace_.size()};
  }

  void check_results() const {
    EXPECT_NEAR(loss_, expected_loss_, 1e-5);
    EXPECT_THAT(grad_hidden_, Pointwise(FloatNear(1e-7F), expected_hidden_));
    EXPECT_THAT(grad_weight_, Pointwise(FloatNear(1e-7F), expected_weight_));
  }

  std::vector<float> hidden_ = std::vector<float>(kTokens * kHiddenSize);
  std::vector<float> weight_ = std::vector<float>(kVocab * kHiddenSize);
  std::vector<int> targets_ = std::vector<int>(kTokens);
  std::vector<float> grad_hidden_ = hidden_;
  std::vector<float> grad_weight_ = weight_;
  LossInputs inputs_{rows(hidden_), rows(weight_),
                     Tensor::contiguous(targets_.data(), DType::kInt32, {kTokens})};
  LossOutputs outputs_{};
  LossUpstream upstream_{};
  LossGradients gradients_{rows(grad_hidden_), rows(grad_weight_)};
  Context context_;

 private:
  void expect_token(int64_t token) {
    std::vector<double> terms(kVocab);
    double sum = 0;
    for (int64_t vocab_id = 0; vocab_id < kVocab; ++vocab_id) {
      double logit = 0;
      for (int i = 0; i < kHiddenSize; ++i) {
        logit += static_cast<double>(hidden_[token * kHiddenSize + i]) *
                 weight_[vocab_id * kHiddenSize + i];
      }
      sum += terms[vocab_id] = std::exp(logit);
    }
    expected_loss_ -= std::log(terms[targets_[token]] / sum) / kTokens;
    for (int64_t vocab_id = 0; vocab_id < kVocab; ++vocab_id) {
      const double slope =
          (terms[vocab_id] / sum - (vocab_id == targets_[token] ? 1 : 0)) / kTokens;
      for (int i = 0; i < kHiddenSize; ++i) {
        expected_hidden_[token * kHiddenSize + i] += slope * weight_[vocab_id * kHiddenSize + i];
        expected_weight_[vocab_id * kHiddenSize + i] += slope * hidden_[token * kHiddenSize + i];
      }
    }
  }

  double expected_loss_ = 0;
  std::vector<double> expected_hidden_ = std::vector<double>(hidden_.size());
  std::vector<double> expected_weight_ = std::vector<double>(weight_.size());
  std::vector<std::byte> saved_;
  std::vector<std::byte> workspace_;
  float loss_ = kNaN;
  float one_ = 1;
};

TEST_F(Loss, KeepsLogitsInLentMemoryAndRunsBackwardTwice) {
  inputs_.may_keep_logits = true;
  inputs_.max_scratch_bytes = 3 << 20;
  const LossMemory needs = memory_for(inputs_);
  ASSERT_TRUE(needs.keeps_logits && needs.borrows_grad_weight);
  provide(needs);
  linear_cross_entropy(inputs_, outputs_, context_);
  for (int pass = 0; pass < 2; ++pass) {
    linear_cross_entropy_backward(inputs_, upstream_, gradients_, context_);
    check_results();
  }
}

TEST_F(Loss, EveryInstructionSetOfThisProcessorIsRight) {
  const vocab::Problem problem = vocab::check_inputs(inputs_);
  const LossMemory needs = memory_for(inputs_);
  for (const cpu::Isa isa : {cpu::Isa::kBaseline, cpu::Isa::kAvx2, cpu::Isa::kAvx512}) {
    if (isa > cpu::best_isa()) break;
    SCOPED_TRACE(name(isa));
    provide(needs);
    const auto back_end = cpu::kVocab.plan(problem, cpu::hardware_with(isa), context_);
    const auto forward =
        vocab::Plan::choose(problem, back_end->abilities(problem), vocab::Pass::kForward);
    vocab::Memory memory{forward.workspace_in(context_)};
    const auto results = vocab::check_outputs(inputs_, outputs_, needs, memory);
    vocab::run_forward(forward, memory, *back_end, results);
    const auto views = vocab::check_backward(inputs_, upstream_, gradients_, needs, memory);
    vocab::run_backward(forward.for_backward(), memory, *back_end, views.upstream, views.gradients);
    check_results();
  }
}

TEST_F(Loss, RefusesTooLittleRoomForWhatItSaves) {
  provide(memory_for(inputs_));
  --outputs_.saved.shape[0];
  EXPECT_THAT([&] { linear_cross_entropy(inputs_, outputs_, context_); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("saved")));
}

}  // namespace
}  // namespace softfuse
