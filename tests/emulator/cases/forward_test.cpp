// Every forward kernel in the table of portable ones, and the planner and the combine around them.
#include <gtest/gtest.h>

#include "arch/sm80/attention/variants.h"
#include "base/errors.h"
#include "cases/attention_inputs.h"
#include "softfuse/paged.h"

namespace softfuse::emulator {
namespace {

using cuda::Scores;
using sm80::kVariants;
using sm80::Use;

// One compiled kernel.
struct ForwardKernel {
  sm80::ForwardShape shape() const { return kVariants[row].shape.for_scores(scores); }

  // The general kernels get rows that they must pad.
  HeadDims head_dims() const {
    if (shape().is_wide()) return wide_head_dims(arithmetic);
    const int padding = scores == Scores::kGeneral ? 8 : 0;
    return {shape().key_bytes / 2 - padding, shape().value_bytes / 2 - padding};
  }

  std::string name() const {
    return text(
        softfuse::name(arithmetic), '_',
        shape().is_wide() ? "wide" : text('d', shape().key_bytes / 2, 'v', shape().value_bytes / 2),
        cuda::suffix(scores));
  }

  void expect_it_ran(const Explanation& explanation, const std::string& family) const {
    EXPECT_EQ(explanation.kernel, text(family, mma::kBackend, '_', name()));
    EXPECT_TRUE(has_launched(shape().warps, shape().footprint()));
  }

  size_t row;
  Arithmetic arithmetic;
  Scores scores;
};

std::vector<ForwardKernel> every_kernel(bool is_paged, bool is_scaled = false) {
  using enum Arithmetic;
  std::vector<ForwardKernel> kernels;
  for (size_t row = 0; row < kVariants.size(); ++row) {
    const auto& [use, shape, local_bytes] = kVariants[row];
    if ((use != Use::kTensor) != is_paged || (use == Use::kScaledPages) != is_scaled) continue;
    for (const Arithmetic arithmetic : {kBFloat16, kFloat16, kTf32, kFp32}) {
      if (arithmetic > kFloat16 && (is_paged || !shape.is_wide())) continue;
      for (const Scores scores :
           {Scores::kPlain, Scores::kMasked, Scores::kModified, Scores::kGeneral}) {
        if (local_bytes.leanest_for(scores) == scores) kernels.push_back({row, arithmetic, scores});
      }
    }
  }
  return kernels;
}

std::string test_name(const testing::TestParamInfo<ForwardKernel>& info) {
  return text("row", info.param.row, '_', info.param.name());
}

class Forward : public testing::TestWithParam<ForwardKernel> {
 protected:
  static void run(Tensors& tensors, AttentionInputs inputs) {
    add_score_options(tensors, GetParam().scores, inputs);
    run_forward(tensors, inputs);
    if (tensors.are_on_gpu()) GetParam().expect_it_ran(explain(inputs), "attention_forward_");
  }
};
INSTANTIATE_TEST_SUITE_P(, Forward, testing::ValuesIn(every_kernel(false)), test_name);

TEST_P(Forward, Dense) {
  expect_same_as_cpu(GetParam().arithmetic, [](Tensors& tensors) {
    run(tensors, dense_inputs(tensors, GetParam().arithmetic, GetParam().head_dims()));
  });
}

TEST_P(Forward, Packed) {
  expect_same_as_cpu(GetParam().arithmetic, [](Tensors& tensors) {
    run(tensors, packed_inputs(tensors, GetParam().arithmetic, GetParam().head_dims()));
  });
}

TEST(ForwardEdges, RepacksRowsThatAreNotAligned) {
  for (const Arithmetic arithmetic : {Arithmetic::kFloat16, Arithmetic::kFp32}) {
    expect_same_as_cpu(arithmetic, [&](Tensors& tensors) {
      run_forward(tensors, dense_inputs(tensors, arithmetic, {21, 13}));
    });
  }
}

TEST(ForwardEdges, HandsOutMoreTilesThanThereAreCtas) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    // The first queries see no key.
    run_forward(tensors, dense_inputs(tensors, Arithmetic::kFloat16, {64, 64}, 400, 300));
  });
}

TEST(ForwardEdges, ListsTheLaterSegmentsOfALongTile) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    constexpr int kQueries = 48;
    AttentionInputs inputs = dense_inputs(tensors, Arithmetic::kFloat16, {16, 16}, kQueries, 4000);
    std::vector<int> edges;
    for (int run = 0; run < 4 * kQueries; ++run)
      edges.insert(edges.end(), {20 * run, 20 * run + 3});
    const Tensor flat = tensors.indices(edges);
    inputs.key_spans = Tensor::contiguous(flat.data, flat.dtype, {1, kQueries, 4, 2}, flat.device);
    run_forward(tensors, inputs);
  });
}

TEST(ForwardEdges, RescalesWhenTheMaximumLeaps) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    AttentionInputs inputs = dense_inputs(tensors, Arithmetic::kFloat16, {64, 64}, 70, 400);
    inputs.scale = 1;
    run_forward(tensors, inputs);
  });
}

TEST(ForwardEdges, PlansMoreSequencesThanAWarpHasLanes) {
  expect_same_as_cpu(Arithmetic::kFloat16, [](Tensors& tensors) {
    AttentionInputs inputs = packed_inputs(tensors, Arithmetic::kFloat16, {16, 16});
    const auto offsets = [&](const Tensor& tokens) {
      constexpr int kSequences = 40;
      std::vector<int> values(kSequences + 1);
      for (int i = 0; i <= kSequences; ++i)
        values[i] = i * static_cast<int>(tokens.shape[0]) / kSequences;
      return tensors.indices(values);
    };
    inputs.cu_seqlens_q = offsets(inputs.q);
    inputs.cu_seqlens_k = offsets(inputs.k);
    run_forward(tensors, inputs);
  });
}

class Paged : public testing::TestWithParam<ForwardKernel> {
 protected:
  static PagedAttentionInputs inputs_for(Tensors& tensors, DType cache_dtype) {
    const int queries = kVariants[GetParam().row].use == Use::kPagesForFewQueries ? 5 : 70;
    return paged_inputs(tensors, dtype_of(GetParam().arithmetic), cache_dtype,
                        GetParam().head_dims(), queries);
  }

  static void run(Tensors& tensors, const PagedAttentionInputs& inputs) {
    run_paged(tensors, inputs, inputs.q.dtype);
    if (tensors.are_on_gpu()) GetParam().expect_it_ran(explain(inputs), "paged_");
  }
};
INSTANTIATE_TEST_SUITE_P(, Paged, testing::ValuesIn(every_kernel(true)), test_name);

TEST_P(Paged, CacheOfTheQueriesType) {
  expect_same_as_cpu(GetParam().arithmetic, [](Tensors& tensors) {
    PagedAttentionInputs inputs = inputs_for(tensors, dtype_of(GetParam().arithmetic));
    inputs.num_splits = 1;
    if (has_modifier(GetParam().scores)) inputs.softcap = 4;
    if (GetParam().scores == Scores::kGeneral) {
      inputs.key_spans = key_spans_for(tensors, inputs.q);
      inputs.sinks = tensors.normal(DType::kFloat32, {kHeads});
      inputs.qq_bias = tensors.normal(DType::kFloat32, {70, 70});
    }
    run(tensors, inputs);
  });
}

std::vector<ForwardKernel> every_fp8_kernel() {
  std::vector<ForwardKernel> kernels = every_kernel(true);
  std::erase_if(kernels, [](const ForwardKernel& kernel) { return !has_modifier(kernel.scores); });
  return kernels;
}

class PagedFp8 : public Paged {
 protected:
  static void check(DType cache_dtype, int kv_splits) {
    expect_same_as_cpu(GetParam().arithmetic, [&](Tensors& tensors) {
      PagedAttentionInputs inputs = inputs_for(tensors, cache_dtype);
      inputs.k_scale = -0.75;
      inputs.v_scale = 1.5;
      inputs.num_splits = kv_splits;
      if (GetParam().scores == Scores::kGeneral)
        inputs.key_spans = key_spans_for(tensors, inputs.q);
      run(tensors, inputs);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, PagedFp8, testing::ValuesIn(every_fp8_kernel()), test_name);

TEST_P(PagedFp8, E4m3) { check(DType::kFloat8E4M3, 1); }
TEST_P(PagedFp8, E4m3Fnuz) { check(DType::kFloat8E4M3Fnuz, 1); }
TEST_P(PagedFp8, E5m2WithKvSplits) { check(DType::kFloat8E5M2, 2); }

class PagedWithTokenScales : public Paged {
 protected:
  static void check(DType cache_dtype, int64_t groups, int64_t rope_dim, int64_t offset) {
    expect_same_as_cpu(GetParam().arithmetic,
                       [&](Tensors& tensors) {
                         PagedAttentionInputs inputs = inputs_for(tensors, cache_dtype);
                         Dims shape = inputs.k_cache.shape;
                         const auto scales_for = [&](Tensor& cache, int64_t spare_columns) {
                           cache.data = static_cast<std::byte*>(cache.data) + offset;
                           cache.shape[-1] = (cache.shape[-1] - spare_columns - offset) /
                                             (8 * groups) * (8 * groups);
                           shape[-1] = groups;
                           return tensors.powers_of_two(shape);
                         };
                         inputs.k_scale = scales_for(inputs.k_cache, rope_dim);
                         inputs.v_scale = scales_for(inputs.v_cache, 0);
                         shape[-1] = rope_dim;
                         if (rope_dim > 0)
                           inputs.k_rope_cache = tensors.normal(inputs.q.dtype, shape);
                         inputs.q.shape[-1] = inputs.k_cache.shape[-1] + rope_dim;
                         run_paged(tensors, inputs, inputs.q.dtype);
                         if (tensors.are_on_gpu())
                           GetParam().expect_it_ran(explain(inputs), "paged_scaled_");
                       },
                       {kGpus.end() - 2, kGpus.end()});
  }
};
INSTANTIATE_TEST_SUITE_P(, PagedWithTokenScales, testing::ValuesIn(every_kernel(true, true)),
                         test_name);

TEST_P(PagedWithTokenScales, RowsAtMultiplesOfFourBytes) { check(DType::kFloat8E4M3, 1, 0, 4); }
TEST_P(PagedWithTokenScales, GroupsAndRopeColumns) { check(DType::kFloat8E5M2, 3, 24, 0); }
TEST_P(PagedWithTokenScales, RowsThatAreNotAligned) { check(DType::kFloat8E4M3Fnuz, 2, 21, 1); }

// Each of these changes one thing in a decode.
void check_decode(int keys, const std::function<void(PagedAttentionInputs&)>& change,
                  DType out_dtype = DType::kFloat16) {
  expect_same_as_cpu(Arithmetic::kFloat16, [&](Tensors& tensors) {
    PagedAttentionInputs inputs =
        paged_inputs(tensors, DType::kFloat16, DType::kFloat16, {16, 16}, 1, keys);
    change(inputs);
    run_paged(tensors, inputs, out_dtype);
  });
}

TEST(PagedEdges, ChoosesKvSplitsOnTheDevice) {
  check_decode(1100, [](PagedAttentionInputs&) {});
}

TEST(PagedEdges, FlushesTheAccumulatorOfALongSequence) {
  check_decode(cuda::kMaxSummedKeys + 100,
               [](PagedAttentionInputs& inputs) { inputs.num_splits = 1; });
}

TEST(PagedEdges, ReadsCachesThatAreNotAligned) {
  check_decode(100, [](PagedAttentionInputs& inputs) {
    for (Tensor* cache : {&inputs.k_cache, &inputs.v_cache}) {
      cache->data = static_cast<Float16*>(cache->data) + 1;
      cache->shape[-1] = 8;
    }
    inputs.q.shape[-1] = 8;
  });
}

TEST(PagedEdges, WritesFp8) {
  check_decode(
      100, [](PagedAttentionInputs& inputs) { inputs.out_scale = 0.125; }, DType::kFloat8E4M3);
}

}  // namespace
}  // namespace softfuse::emulator
