// Attention over a paged KV cache, and the writing of that cache.
#pragma once

#include <cstdint>
#include <optional>

#include "softfuse/attention.h"
#include "softfuse/context.h"
#include "softfuse/export.h"
#include "softfuse/tensor.h"

namespace softfuse {

struct PagedAttentionInputs {
  Tensor q;             // [Tq, Hq, D], 16-bit, or float8_e4m3fn if the caches are
  Tensor k_cache;       // [pages, page_size, Hkv, D], of q's type or FP8
  Tensor v_cache;       // [pages, page_size, Hkv, Dv], of k_cache's type
  Tensor block_table;   // [B, max_pages]
  Tensor cu_seqlens_q;  // [B + 1]
  Tensor seqlens_k;     // [B]; counts the new tokens, which are already in the cache

  std::optional<int64_t> max_seqlen_q{};
  std::optional<int64_t> max_seqlen_k{};

  bool causal = true;
  std::optional<double> scale{};  // D^-0.5 if unset
  Window window{};
  std::optional<double> softcap{};
  std::optional<Tensor> alibi_slopes{};  // [Hq] or [B, Hq]
  std::optional<Tensor> sinks{};         // [Hq]
  std::optional<Tensor> qq_bias{};       // [query, new key] or [B, query, new key]

  // Both caches may also have float32 [pages, page_size, Hkv], one for each token and head, or
  // [pages, page_size, Hkv, groups], one for each group of columns.
  std::optional<Scale> k_scale{};
  std::optional<Scale> v_scale{};
  std::optional<Scale> out_scale{};

  std::optional<int64_t> num_splits{};  // Chosen on the device if unset
  bool batch_invariant = false;
  std::optional<Backend> backend{};
  std::optional<Tensor> key_spans{};    // [Tq, n, 2]
  std::optional<Tensor> key_indices{};  // [Tq, K]: the only keys that each query reads
  // [pages, page_size, Hkv, Dr], of q's type: the keys' last columns, which k_cache then lacks.
  std::optional<Tensor> k_rope_cache{};
  std::optional<int64_t> max_sms{};
  std::optional<Scale> q_scale{};
  std::optional<Precision> precision{};  // kFp8, if set
};

// The outputs are in the packed layout. out is of q's type, 16-bit for an FP8 q, or FP8.
SOFTFUSE_API void paged_attention(const PagedAttentionInputs& inputs,
                                  const AttentionOutputs& outputs, const Context& context = {});

// These two check the inputs and run nothing. They look at shapes, strides and alignment only.
SOFTFUSE_API size_t workspace_bytes(const PagedAttentionInputs& inputs);
SOFTFUSE_API Explanation explain(const PagedAttentionInputs& inputs);

struct CacheWrite {
  Tensor k;        // [T, Hkv, D], bfloat16 or float16
  Tensor v;        // [T, Hkv, Dv]
  Tensor k_cache;  // Written
  Tensor v_cache;  // Written
  Tensor slots;    // [T]: page * page_size + offset in the page. A negative one skips its token.

  // Scales for each token are computed, and written.
  std::optional<Scale> k_scale{};
  std::optional<Scale> v_scale{};
};

// Needs no workspace.
SOFTFUSE_API void write_kv_cache(const CacheWrite& write, const Context& context = {});
SOFTFUSE_API Explanation explain(const CacheWrite& write);

}  // namespace softfuse
