// Entry points that only the PyTorch binding needs. They are exported, but not installed.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "softfuse/paged.h"

namespace softfuse {

// What `seqlens_k` holds. The differences of offsets would cost the caller a launch.
enum class KeyCounts : uint8_t { kLengths, kOffsets };

SOFTFUSE_API void paged_attention(const PagedAttentionInputs& inputs, KeyCounts counts,
                                  const AttentionOutputs& outputs, const Context& context);
SOFTFUSE_API size_t workspace_bytes(const PagedAttentionInputs& inputs, KeyCounts counts);

// One inference step of a batch whose sequences all have as many queries as each other, and as many
// new tokens. It needs no offsets and no slots.
struct UniformStep {
  // The rest of `paged_attention`'s inputs. Its three index tensors are not read.
  PagedAttentionInputs attention;
  int64_t sequences = 0;
  // [B, max_pages], or [B] for one page each. If unset, sequence i has page i.
  std::optional<Tensor> block_table{};
  // The tokens that the cache holds before the step: one number for all, or [B].
  std::variant<int64_t, Tensor> cache_seqlens{};
  // [B * new tokens, Hkv, D or Dv]. They are written behind those first.
  std::optional<Tensor> k{};
  std::optional<Tensor> v{};
};

SOFTFUSE_API void append_and_attend(const UniformStep& step, const AttentionOutputs& outputs,
                                    const Context& context = {});
SOFTFUSE_API size_t workspace_bytes(const UniformStep& step);

// PyTorch's compiler needs an operator that writes to one cache only.
enum class Caches : uint8_t { kKeys, kValues, kBoth };

SOFTFUSE_API void write_kv_cache(const CacheWrite& write, Caches written, const Context& context);

}  // namespace softfuse
