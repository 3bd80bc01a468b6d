// `key_indices`, `max_sms` and FP8 queries, with the auxiliary kernels that they bring.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "cases/attention_inputs.h"

namespace softfuse::emulator {
namespace {

constexpr int kQueries = 6;

// The second sequence has 200 keys. Some indices repeat, and some lie outside their sequence.
PagedAttentionInputs indexed_inputs(Tensors& tensors, int width,
                                    DType cache_dtype = DType::kFloat16) {
  PagedAttentionInputs inputs =
      paged_inputs(tensors, DType::kFloat16, cache_dtype, {16, 16}, kQueries - 1);
  std::vector<int> keys(size_t{1} * kQueries * width);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = static_cast<int>(i * 37 % 223) - 9;
  const Tensor flat = tensors.indices(keys);
  inputs.key_indices = Tensor::contiguous(flat.data, flat.dtype, {kQueries, width}, flat.device);
  return inputs;
}

class KeyIndices : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, KeyIndices, testing::Values(5, 128, 700),
                         testing::PrintToStringParamName());

TEST_P(KeyIndices, Plain) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    run_paged(tensors, indexed_inputs(tensors, GetParam()), DType::kFloat16);
  });
}

TEST_P(KeyIndices, WithEveryOptionAndPadding) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    PagedAttentionInputs inputs = indexed_inputs(tensors, GetParam(), DType::kFloat8E4M3);
    inputs.cu_seqlens_q = tensors.indices({0, 1, kQueries - 1});
    inputs.window = {150, 0};
    inputs.key_spans = key_spans_for(tensors, inputs.q);
    inputs.alibi_slopes = tensors.normal(DType::kFloat32, {2, kHeads}, 0.02F);
    inputs.qq_bias = tensors.normal(DType::kFloat32, {2, 3, 3});
    inputs.sinks = tensors.normal(DType::kFloat32, {kHeads});
    run_paged(tensors, inputs, DType::kFloat16);
  });
}

// Which rows of out are NaN, on the GPU.
std::vector<bool> spoiled_rows(const std::function<void(Tensors&, PagedAttentionInputs&)>& spoil) {
  reset_gpu(kGpus[0], 0);
  Tensors tensors(kGpus[0].device);
  PagedAttentionInputs inputs = indexed_inputs(tensors, 100);
  spoil(tensors, inputs);
  run_paged(tensors, inputs, DType::kFloat16);
  const std::vector<float> out = values_of(tensors.outputs()[0].tensor);
  std::vector<bool> rows(kQueries);
  for (int row = 0; row < kQueries; ++row) rows[row] = std::isnan(out[out.size() / kQueries * row]);
  return rows;
}

TEST(KeyIndicesEdges, ABadIndexSpoilsOnlyItsSequence) {
  const std::vector<bool> first{true, false, false, false, false, false};
  const std::vector<bool> second{false, true, true, true, true, true};
  EXPECT_EQ(first, spoiled_rows([](Tensors&, PagedAttentionInputs& inputs) {
              *static_cast<int*>(inputs.block_table.data) = 1 << 20;
            }));
  EXPECT_EQ(second, spoiled_rows([](Tensors& tensors, PagedAttentionInputs& inputs) {
              inputs.seqlens_k = tensors.indices({37, 999});
            }));
  EXPECT_EQ(second, spoiled_rows([](Tensors& tensors, PagedAttentionInputs& inputs) {
              inputs.cu_seqlens_q = tensors.indices({0, 1, -4});
            }));
}

TEST(KeyIndicesEdges, FindsEachOfMoreSequencesThanAWarpHasLanes) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    constexpr int kSequences = 70;
    PagedAttentionInputs inputs = indexed_inputs(tensors, 40);
    std::vector<int> offsets(kSequences + 1);
    std::vector<int> lengths(kSequences);
    for (int i = 0; i < kSequences; ++i) {
      offsets[i + 1] = (i + 1) * kQueries / kSequences;
      lengths[i] = 200 - 2 * i;
    }
    inputs.cu_seqlens_q = tensors.indices(offsets);
    inputs.seqlens_k = tensors.indices(lengths);
    inputs.block_table.shape[0] = kSequences;
    inputs.block_table.strides[0] = 0;
    run_paged(tensors, inputs, DType::kFloat16);
  });
}

// Scales that are powers of two leave the GPU nothing to round.
TEST(Fp8Inputs, Dense) {
  for (const int64_t dim : {64, 21}) {
    expect_same_as_cpu(Arithmetic::kFloat16, [&](Tensors& tensors) {
      const auto operand = [&](int64_t tokens, int64_t heads) {
        return tensors.normal(DType::kFloat8E4M3, {2, tokens, heads, dim});
      };
      const AttentionInputs inputs{.q = operand(20, 4),
                                   .k = operand(70, 2),
                                   .v = operand(70, 2),
                                   .q_scale = tensors.powers_of_two({4}),
                                   .k_scale = 0.5,
                                   .v_scale = tensors.powers_of_two({2})};
      attention(inputs, {tensors.output("out", DType::kFloat16, inputs.q.shape)},
                tensors.workspace(workspace_bytes(inputs)));
    });
  }
}

TEST(Fp8Inputs, Paged) {
  expect_same_as_cpu(Arithmetic::kBFloat16, [](Tensors& tensors) {
    PagedAttentionInputs inputs =
        paged_inputs(tensors, DType::kFloat8E4M3, DType::kFloat8E4M3, {64, 64}, 5);
    inputs.q_scale = tensors.powers_of_two({kHeads});
    inputs.k_scale = 0.3;
    run_paged(tensors, inputs, DType::kBFloat16);
  });
}

void expect_grids_of_at_most(int ctas, const std::function<void(Tensors&)>& call) {
  Hardware gpu = kGpus[0];
  gpu.sm_count = 8;
  expect_same_as_cpu(Arithmetic::kFloat16, call, {gpu});
  EXPECT_EQ(std::ranges::max(launches(), {}, &LaunchShape::ctas).ctas, ctas);
}

TEST(MaxSms, BoundsEveryGridOfAPagedCall) {
  expect_grids_of_at_most(3, [](Tensors& tensors) {
    PagedAttentionInputs inputs = indexed_inputs(tensors, 700);
    inputs.num_splits = 4;
    inputs.max_sms = 3;
    run_paged(tensors, inputs, DType::kFloat16);
  });
}

TEST(MaxSms, BoundsEveryGridOfBothPasses) {
  expect_grids_of_at_most(1, [](Tensors& tensors) {
    AttentionInputs inputs = dense_inputs(tensors, Arithmetic::kFloat16, {21, 13}, 150, 300);
    inputs.max_sms = 1;
    const AttentionOutputs results = run_forward(tensors, inputs);
    const AttentionBackwardInputs backward{
        .forward = inputs,
        .out = results.out,
        .lse = results.lse.value(),
        .grad_out = tensors.normal(results.out.dtype, results.out.shape)};
    attention_backward(backward,
                       {tensors.output_like("dQ", inputs.q), tensors.output_like("dK", inputs.k),
                        tensors.output_like("dV", inputs.v)},
                       tensors.workspace(workspace_bytes(backward)));
  });
}

}  // namespace
}  // namespace softfuse::emulator
