#include <algorithm>

#include "operator.h"

namespace softfuse::binding {
namespace {

void bind_score_options(Binder& arg, PagedAttentionInputs& inputs) {
  arg("causal", inputs.causal);
  arg("scale", inputs.scale);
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
    arg.size("max_seqlen_q", max_seqlen_q);
    arg.size("max_seqlen_k", max_seqlen_k);
    bind_score_options(arg, *this);
    arg("sinks", sinks);
    arg("qq_bias", qq_bias);
    arg("key_spans", key_spans);
    arg.tensor_or_number("k_scale", "k_scale_number", k_scale);
    arg.tensor_or_number("v_scale", "v_scale_number", v_scale);
    arg.tensor_or_number("out_scale", "out_scale_number", out_scale);
    arg("num_splits", num_splits);
    arg("batch_invariant", batch_invariant);
    arg("backend", backend);
    arg("return_lse", return_lse);
    if (kTakesOut) arg.output("out", out);
  }
};

template <KeyCounts kCounts>
void attend(Call& call, const Paged<false>& inputs) {
  run(inputs, kCounts, call.provider(inputs.q.device, [&] {
    return AttentionOutputs{call.add_result_like(inputs.q, inputs.v_cache.shape[-1]),
                            call.add_optional_lse(inputs.return_lse, inputs.q)};
  }));
}

// PyTorch's compiler takes no None from an operator that writes.
void run_into(Call& call, const Paged<true>& inputs) {
  run(inputs, KeyCounts::kLengths, call.provider(inputs.q.device, [&] {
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

template <bool kWritesKeys, bool kWritesValues>
struct Write : CacheWrite {
  void bind(Binder& arg) {
    arg("k", k);
    arg("v", v);
    arg.output("k_cache", k_cache, kWritesKeys);
    arg.output("v_cache", v_cache, kWritesValues);
    arg("slots", slots);
    arg.tensor_or_number("k_scale", "k_scale_number", k_scale);
    arg.tensor_or_number("v_scale", "v_scale_number", v_scale);
  }
};

template <Caches kWritten>
void run_write(Call& call,
               const Write<kWritten != Caches::kValues, kWritten != Caches::kKeys>& write) {
  write_kv_cache(write, kWritten, call.context(write.k.device));
}

const Registration kOperators[] = {
    define<attend<KeyCounts::kLengths>>("paged_attention", "(Tensor, Tensor)"),
    define<attend<KeyCounts::kOffsets>>("paged_attention_by_offsets", "(Tensor, Tensor)"),
    define<run_into>("paged_attention_into", "Tensor"),
    define_explain<Paged<false>>("paged_attention"),
    define<run_append>("append_and_attend", "(Tensor, Tensor)"),
    define<run_write<Caches::kBoth>>("write_kv_cache", "()"),
    // For compiled graphs: Inductor copies, and can garble, two views that one operator writes.
    define<run_write<Caches::kKeys>>("write_k_cache", "()"),
    define<run_write<Caches::kValues>>("write_v_cache", "()"),
    define_explain<Write<false, false>>("write_kv_cache"),
};

}  // namespace
}  // namespace softfuse::binding
