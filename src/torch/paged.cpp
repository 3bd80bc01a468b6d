#include <algorithm>

#include "operator.h"

namespace softfuse::binding {
namespace {

void bind_score_options(Binder& arg, PagedAttentionInputs& inputs) {
  arg("window_left", inputs.window.left);
  arg("window_right", inputs.window.right);
  arg("softcap", inputs.softcap);
  arg("alibi_slopes", inputs.alibi_slopes);
}

template <bool kTakesOut>
struct Paged : PagedAttentionInputs {
  bool return_lse = false;
  Tensor out;

  void bind(Binder& arg) {
    arg("q", q);
    arg("k_cache", k_cache);
    arg("v_cache", v_cache);
    arg("block_table", block_table);
    arg("cu_seqlens_q", cu_seqlens_q);
    arg("seqlens_k", seqlens_k);
    arg("return_lse", return_lse);
    if (kTakesOut) arg.output("out", out);
    arg.size("max_seqlen_q", max_seqlen_q);
    arg.size("max_seqlen_k", max_seqlen_k);
    arg("causal", causal);
    arg("scale", scale);
    arg.start_rare();
    bind_score_options(arg, *this);
    arg("sinks", sinks);
    arg("qq_bias", qq_bias);
    arg("key_spans", key_spans);
    arg("key_indices", key_indices);
    arg("k_rope_cache", k_rope_cache);
    arg("max_sms", max_sms);
    arg("precision", precision);
    arg.tensor_or_number("q_scale", "q_scale_number", q_scale);
    arg.tensor_or_number("k_scale", "k_scale_number", k_scale);
    arg.tensor_or_number("v_scale", "v_scale_number", v_scale);
    arg.tensor_or_number("out_scale", "out_scale_number", out_scale);
    arg("num_splits", num_splits);
    arg("batch_invariant", batch_invariant);
    arg("backend", backend);
  }
};

template <KeyCounts kCounts>
void attend(Call& call, const Paged<false>& inputs) {
  run(inputs, kCounts, inputs.q.dtype, call.provider(inputs.q.device, [&] {
    return AttentionOutputs{call.add_result_like(inputs.q, inputs.v_cache.shape[-1]),
                            call.add_optional_lse(inputs.return_lse, inputs.q)};
  }));
}

// PyTorch's compiler takes no None from an operator that writes.
void run_into(Call& call, const Paged<true>& inputs) {
  run(inputs, KeyCounts::kLengths, inputs.out.dtype, call.provider(inputs.q.device, [&] {
    return AttentionOutputs{inputs.out, add_lse_if(inputs.return_lse, call, inputs.q)};
  }));
}

struct Append : UniformStep {
  bool return_lse = false;

  void bind(Binder& arg) {
    std::optional<Tensor> lengths;
    arg("q", attention.q);
    arg.output("k_cache", attention.k_cache);
    arg.output("v_cache", attention.v_cache);
    arg("sequences", sequences);
    arg("block_table", block_table);
    arg("cache_seqlens", lengths);
    arg("cache_seqlen", cache_seqlens.emplace<int64_t>());
    arg("k", k);
    arg("v", v);
    arg("causal", attention.causal);
    arg("scale", attention.scale);
    bind_score_options(arg, attention);
    arg("num_splits", attention.num_splits);
    arg("return_lse", return_lse);
    if (lengths) cache_seqlens = *lengths;
  }
};

// out has an axis of sequences, which saves the host a view.
void run_append(Call& call, const Append& step) {
  const Tensor& q = step.attention.q;
  const auto add_results = [&] {
    const Dims shape{q.shape[0], q.shape[1], step.attention.v_cache.shape[3]};
    const int64_t queries = shape[0] / std::max<int64_t>(step.sequences, 1);
    const Tensor out =
        call.add_result({step.sequences, queries, shape[1], shape[2]}, q.dtype, q.device);
    return AttentionOutputs{Tensor::contiguous(out.data, q.dtype, shape, q.device),
                            call.add_optional_lse(step.return_lse, q)};
  };
  run(step, call.provider(q.device, add_results));
}

template <Written kWritten>
struct Write : CacheWrite {
  void bind(Binder& arg) {
    arg("k", k);
    arg("v", v);
    arg.output("k_cache", k_cache, kWritten.k_cache);
    arg.output("v_cache", v_cache, kWritten.v_cache);
    arg("slots", slots);
    if (kWritten.k_scale || kWritten.v_scale) {
      arg.output("k_scale", std::get<Tensor>(k_scale.emplace(Tensor{})), kWritten.k_scale);
      arg.output("v_scale", std::get<Tensor>(v_scale.emplace(Tensor{})), kWritten.v_scale);
    } else {
      arg.tensor_or_number("k_scale", "k_scale_number", k_scale);
      arg.tensor_or_number("v_scale", "v_scale_number", v_scale);
    }
  }
};

template <Written kWritten>
void run_write(Call& call, const Write<kWritten>& write) {
  write_kv_cache(write, kWritten, call.context(write.k.device));
}

const Registration kOperators[] = {
    define<attend<KeyCounts::kLengths>>("paged_attention", "(Tensor, Tensor)"),
    define<attend<KeyCounts::kOffsets>>("paged_attention_by_offsets", "(Tensor, Tensor)"),
    define<run_into>("paged_attention_into", "Tensor"),
    define_explain<Paged<false>>("paged_attention"),
    define<run_append>("append_and_attend", "(Tensor, Tensor)"),
    define<run_write<Written{true, true}>>("write_kv_cache", "()"),
    define<run_write<Written{true, true, true, true}>>("write_kv_cache_and_scales", "()"),
    // For compiled graphs: Inductor copies, and can garble, two views that one operator writes.
    define<run_write<Written{.k_cache = true}>>("write_k_cache", "()"),
    define<run_write<Written{.v_cache = true}>>("write_v_cache", "()"),
    define<run_write<Written{.k_scale = true}>>("write_k_scale", "()"),
    define<run_write<Written{.v_scale = true}>>("write_v_scale", "()"),
    define_explain<Write<Written{}>>("write_kv_cache"),
};

}  // namespace
}  // namespace softfuse::binding
