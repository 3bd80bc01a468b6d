// Entry points that only the PyTorch binding needs. They are exported, but not installed.
#pragma once

#include "softfuse/softfuse.h"

namespace softfuse {

// Gives a call its outputs and fills in its context, once the call has checked its inputs and knows
// what memory it needs. Asking for that beforehand would check and plan twice.
template <class Outputs, class Needs = size_t>
using Provider = std::function<Outputs(const Needs& needs, Context& context)>;

// For a caller who has both already.
auto given(const auto& outputs, const Context& context) {
  return [&](const auto& /*needs*/, Context& own) {
    own = context;
    return outputs;
  };
}

// What `seqlens_k` holds. The differences of offsets would cost the caller a launch.
enum class KeyCounts : uint8_t { kLengths, kOffsets };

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

// The type of attention's result. `out` is the type of the tensor that the caller brings, or q's.
inline DType result_type(DType q, DType out) {
  if (q != DType::kFloat8E4M3) return q;
  return out == DType::kFloat16 ? out : DType::kBFloat16;
}

SOFTFUSE_API void run(const AttentionInputs& inputs, DType out_type,
                      const Provider<AttentionOutputs>& provide);
SOFTFUSE_API void run(const AttentionBackwardInputs& inputs,
                      const Provider<AttentionGradients>& provide);
SOFTFUSE_API void run(const PagedAttentionInputs& inputs, KeyCounts counts, DType out_type,
                      const Provider<AttentionOutputs>& provide);
SOFTFUSE_API void run(const UniformStep& step, const Provider<AttentionOutputs>& provide);
SOFTFUSE_API void run(const LossInputs& inputs, const Provider<LossOutputs, LossMemory>& provide);
SOFTFUSE_API void run(const LossInputs& inputs, const LossUpstream& upstream,
                      const Provider<LossGradients, LossMemory>& provide);
SOFTFUSE_API void run(const LogProbInputs& inputs,
                      const Provider<LogProbOutputs, LossMemory>& provide);
SOFTFUSE_API void run(const LogProbInputs& inputs, const LogProbUpstream& upstream,
                      const Provider<LossGradients, LossMemory>& provide);
SOFTFUSE_API void run(const DivergenceInputs& inputs,
                      const Provider<DivergenceOutputs, LossMemory>& provide);
SOFTFUSE_API void run(const DivergenceInputs& inputs, const DivergenceUpstream& upstream,
                      const Provider<LossGradients, LossMemory>& provide);

// PyTorch's compiler needs an operator that writes to one tensor only.
struct Written {
  bool k_cache = false;
  bool v_cache = false;
  bool k_scale = false;  // If there is one for each token
  bool v_scale = false;
};

SOFTFUSE_API void write_kv_cache(const CacheWrite& write, Written written, const Context& context);

}  // namespace softfuse
