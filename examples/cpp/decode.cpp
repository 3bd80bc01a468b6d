// Writes 40 tokens into a paged cache, and decodes one query over them.
//
// It runs on the CPU. For a GPU, give each tensor device memory and `Device::cuda(index)`, and give
// the context device memory and a stream.
#include <softfuse/softfuse.h>

#include <bit>
#include <cstdint>
#include <iostream>
#include <vector>

namespace {

using softfuse::DType;
using softfuse::Tensor;

constexpr int64_t kTokens = 40;
constexpr int64_t kHeads = 4;
constexpr int64_t kDim = 64;
constexpr int64_t kPages = 8;
constexpr int64_t kPageSize = 16;

// Exact for small whole numbers.
uint16_t to_bfloat16(float value) { return std::bit_cast<uint32_t>(value) >> 16; }
float to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

Tensor halves(std::vector<uint16_t>& values, const softfuse::Dims& shape) {
  return Tensor::contiguous(values.data(), DType::kBFloat16, shape);
}
Tensor indices(std::vector<int64_t>& values, const softfuse::Dims& shape) {
  return Tensor::contiguous(values.data(), DType::kInt64, shape);
}

}  // namespace

int main() {
  std::vector<uint16_t> k_pages(kPages * kPageSize * kDim);
  std::vector<uint16_t> v_pages = k_pages;
  const Tensor k_cache = halves(k_pages, {kPages, kPageSize, 1, kDim});
  const Tensor v_cache = halves(v_pages, {kPages, kPageSize, 1, kDim});
  std::vector<int64_t> table = {5, 0, 2};

  // Token t has the value t, and all keys are alike.
  std::vector<uint16_t> k(kTokens * kDim, to_bfloat16(1));
  std::vector<uint16_t> v;
  std::vector<int64_t> slots;
  for (int64_t token = 0; token < kTokens; ++token) {
    v.insert(v.end(), kDim, to_bfloat16(static_cast<float>(token)));
    slots.push_back(table[token / kPageSize] * kPageSize + token % kPageSize);
  }
  softfuse::write_kv_cache({.k = halves(k, {kTokens, 1, kDim}),
                            .v = halves(v, {kTokens, 1, kDim}),
                            .k_cache = k_cache,
                            .v_cache = v_cache,
                            .slots = indices(slots, {kTokens})});

  std::vector<uint16_t> q(kHeads * kDim, to_bfloat16(1));
  std::vector<uint16_t> out(kHeads * kDim);
  std::vector<int64_t> offsets = {0, 1};
  std::vector<int64_t> lengths = {kTokens};
  const softfuse::PagedAttentionInputs inputs{.q = halves(q, {1, kHeads, kDim}),
                                              .k_cache = k_cache,
                                              .v_cache = v_cache,
                                              .block_table = indices(table, {1, 3}),
                                              .cu_seqlens_q = indices(offsets, {2}),
                                              .seqlens_k = indices(lengths, {1}),
                                              .window = {.left = 9}};
  std::vector<std::byte> workspace(softfuse::workspace_bytes(inputs));
  softfuse::paged_attention(inputs, {.out = halves(out, {1, kHeads, kDim})},
                            {.workspace = workspace.data(), .workspace_bytes = workspace.size()});

  std::cout << softfuse::explain(inputs).kernel << ": the mean of tokens 30 to 39 is "
            << to_float(out[0]) << '\n';
  return to_float(out[0]) == 34.5F ? 0 : 1;
}
