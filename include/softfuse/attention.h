// Attention over dense or packed sequences. docs/api.md has the score formula and the limits.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "softfuse/context.h"
#include "softfuse/export.h"
#include "softfuse/mask.h"
#include "softfuse/tensor.h"

namespace softfuse {

// A query at position p keeps the keys from p - left to p + right. -1 is unbounded.
struct Window {
  int64_t left = -1;
  int64_t right = -1;
};

// The least precision that GEMMs may have. The first two are for float32 inputs, and the last is
// for all others.
enum class Precision : uint8_t { kFp32, kTf32, kFp8 };

// For an FP8 tensor: real = stored * scale. A number, or float32 [1] or [heads] on the same device.
using Scale = std::variant<double, Tensor>;

struct AttentionInputs {
  Tensor q;  // [B, Sq, Hq, D], or packed [Tq, Hq, D]
  Tensor k;  // [B, Sk, Hkv, D], or packed [Tk, Hkv, D]
  Tensor v;  // [B, Sk, Hkv, Dv], or packed [Tk, Hkv, Dv]

  bool causal = false;
  std::optional<double> scale{};  // D^-0.5 if unset
  Window window{};
  std::optional<double> softcap{};
  std::optional<Tensor> alibi_slopes{};  // [Hq] or [B, Hq]
  std::optional<Tensor> sinks{};         // [Hq]
  std::optional<Tensor> bias{};  // Float or bool; broadcasts to [B, Hq, Sq, Sk]. Dense only.

  std::optional<Tensor> cu_seqlens_q{};  // [B + 1]; these two select the packed form
  std::optional<Tensor> cu_seqlens_k{};
  std::optional<int64_t> max_seqlen_q{};
  std::optional<int64_t> max_seqlen_k{};

  std::optional<Precision> precision{};  // That of the inputs if unset, and at least 16 bits
  std::optional<Backend> backend{};      // The fastest that fits if unset
  // Each query's ranges [begin, end) of kept keys: [B or 1, Sq, n, 2], or packed [Tq, n, 2].
  std::optional<Tensor> key_spans{};
  std::optional<BlockMask> mask{};  // Dense only
  double dropout_p = 0;
  // Dropout needs one, and the same in both passes: a number, or one int64 on the tensors' device.
  std::optional<std::variant<int64_t, Tensor>> dropout_seed{};
  std::optional<int64_t> max_sms{};  // The most SMs that the call's kernels may hold at once

  // For q, k and v of type float8_e4m3fn, which have no gradient.
  std::optional<Scale> q_scale{};
  std::optional<Scale> k_scale{};
  std::optional<Scale> v_scale{};
};

struct AttentionOutputs {
  Tensor out;                   // q's shape, with Dv for D. q's type, or either 16-bit one for FP8
  std::optional<Tensor> lse{};  // float32 [B, Hq, Sq], or packed [Hq, Tq]
  // For the backward pass of `attention`: what rounding to float32 took from the lse. Like the lse.
  std::optional<Tensor> lse_residual{};
};

SOFTFUSE_API void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                            const Context& context = {});

struct AttentionBackwardInputs {
  AttentionInputs forward;
  Tensor out;  // As the forward pass gave them
  Tensor lse;
  Tensor grad_out;
  std::optional<Tensor> grad_lse{};  // 0 if unset
  bool wants_bias_gradient = false;
  bool deterministic = false;  // The same bits on every run
  // As the forward pass gave it. If it is unset, that pass runs again to find it.
  std::optional<Tensor> lse_residual{};
};

// Each has its input's shape and type.
struct AttentionGradients {
  Tensor q;
  Tensor k;
  Tensor v;
  std::optional<Tensor> sinks{};
  std::optional<Tensor> bias{};  // Exactly if it is wanted
};

SOFTFUSE_API void attention_backward(const AttentionBackwardInputs& inputs,
                                     const AttentionGradients& gradients,
                                     const Context& context = {});

// These check the inputs and run nothing. They look at shapes, strides and alignment only.
SOFTFUSE_API size_t workspace_bytes(const AttentionInputs& inputs);
SOFTFUSE_API Explanation explain(const AttentionInputs& inputs);
SOFTFUSE_API size_t workspace_bytes(const AttentionBackwardInputs& inputs);
SOFTFUSE_API Explanation explain(const AttentionBackwardInputs& inputs);

}  // namespace softfuse
