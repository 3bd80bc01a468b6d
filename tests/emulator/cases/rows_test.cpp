// The kernels that make one pass over rows.
#include <gtest/gtest.h>

#include "cases/compare.h"
#include "softfuse/merge.h"
#include "softfuse/paged.h"

namespace softfuse::emulator {
namespace {

// Head dims that are read in vectors, and that are not.
class Rows : public testing::TestWithParam<int64_t> {};
INSTANTIATE_TEST_SUITE_P(, Rows, testing::Values(64, 13), testing::PrintToStringParamName());

void run_merge(Tensors& tensors, DType dtype, int64_t head_dim) {
  const auto out = [&] { return tensors.normal(dtype, {2, 9, 3, head_dim}); };
  const auto lse = [&] { return tensors.normal(DType::kFloat32, {2, 3, 9}); };
  const MergeInputs inputs{out(), lse(), out(), lse()};
  merge_attention(
      inputs, {tensors.output_like("out", inputs.out_a), tensors.output_like("lse", inputs.lse_a)});
  merge_attention_backward(
      inputs, {out(), lse()},
      {tensors.output_like("dOutA", inputs.out_a), tensors.output_like("dLseA", inputs.lse_a),
       tensors.output_like("dOutB", inputs.out_b), tensors.output_like("dLseB", inputs.lse_b)});
}

TEST_P(Rows, MergeAndItsGradients) {
  for (const Arithmetic arithmetic :
       {Arithmetic::kBFloat16, Arithmetic::kFloat16, Arithmetic::kFp32}) {
    expect_same_as_cpu(arithmetic, [&](Tensors& tensors) {
      run_merge(tensors, dtype_of(arithmetic), GetParam());
    });
  }
}

// The slots fill the cache, and skip one token.
void run_write(Tensors& tensors, DType dtype, DType cache_dtype, int64_t head_dim) {
  write_kv_cache(
      {.k = tensors.normal(dtype, {7, 2, head_dim}),
       .v = tensors.normal(dtype, {7, 2, head_dim}),
       .k_cache = tensors.output("k_cache", cache_dtype, {2, 3, 2, head_dim}, /*slack=*/0),
       .v_cache = tensors.output("v_cache", cache_dtype, {2, 3, 2, head_dim}, /*slack=*/0),
       .slots = tensors.indices({4, 0, -1, 5, 2, 1, 3})});
}

TEST_P(Rows, WriteKvCache) {
  for (const Arithmetic arithmetic : {Arithmetic::kBFloat16, Arithmetic::kFloat16}) {
    const DType dtype = dtype_of(arithmetic);
    for (const DType cache_dtype : {dtype, DType::kFloat8E4M3, DType::kFloat8E5M2}) {
      expect_same_as_cpu(arithmetic, [&](Tensors& tensors) {
        run_write(tensors, dtype, cache_dtype, GetParam());
      });
    }
  }
}

TEST_P(Rows, WriteKvCacheAndItsScales) {
  expect_same_as_cpu(Arithmetic::kBFloat16, [](Tensors& tensors) {
    const int64_t dim = GetParam();
    const auto output = [&](const char* name, DType dtype, int64_t columns) {
      return tensors.output(name, dtype, {2, 3, 2, columns}, /*slack=*/0);
    };
    write_kv_cache({.k = tensors.normal(DType::kBFloat16, {7, 2, 192}),
                    .v = tensors.normal(DType::kBFloat16, {7, 2, dim}),
                    .k_cache = output("k_cache", DType::kFloat8E4M3, 192),
                    .v_cache = output("v_cache", DType::kFloat8E4M3, dim),
                    .slots = tensors.indices({4, 0, -1, 5, 2, 1, 3}),
                    .k_scale = output("k_scale", DType::kFloat32, 2),
                    .v_scale = output("v_scale", DType::kFloat32, 1)});
  });
}

}  // namespace
}  // namespace softfuse::emulator
