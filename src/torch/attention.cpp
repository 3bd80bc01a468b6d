#include "operator.h"

namespace softfuse::binding {
namespace {

// Views cost the host as much as a launch, so the compatibility wrappers pass tensors as they hold
// them: with `heads_first`, or stacked. Without v, k holds both; without k too, q holds all three.
struct Arguments : AttentionInputs {
  std::optional<bool> deterministic;
  bool heads_first = false;

  Axes axes() const { return static_cast<Axes>(heads_first); }

  void bind_mask(Binder& arg) {
    std::optional<Tensor> blocks;
    std::optional<Tensor> bits;
    std::optional<int64_t> block_queries;
    std::optional<int64_t> block_keys;
    arg("mask_blocks", blocks);
    arg("mask_bits", bits);
    arg("mask_block_queries", block_queries);
    arg("mask_block_keys", block_keys);
    if (blocks) mask = {*blocks, block_queries.value_or(0), block_keys.value_or(0), bits};
  }

  void bind_dropout(Binder& arg) {
    std::optional<double> rate;
    arg("dropout_p", rate);
    arg.tensor_or_number("dropout_seed", "dropout_seed_number", dropout_seed);
    dropout_p = rate.value_or(0);
  }

  // `bind_own` adds the arguments of one operator that every call of it passes.
  void bind(Binder& arg, auto bind_own) {
    std::optional<Tensor> given_k;
    std::optional<Tensor> given_v;
    arg("q", q);
    arg("k", given_k);
    arg("v", given_v);
    bind_own();
    arg("causal", causal);
    arg("scale", scale);
    arg("heads_first", heads_first);
    arg("cu_seqlens_q", cu_seqlens_q);
    arg("cu_seqlens_k", cu_seqlens_k);
    arg.size("max_seqlen_q", max_seqlen_q);
    arg.size("max_seqlen_k", max_seqlen_k);
    arg.start_rare();
    arg("window_left", window.left);
    arg("window_right", window.right);
    arg("deterministic", deterministic);
    arg("precision", precision);
    arg("softcap", softcap);
    arg("alibi_slopes", alibi_slopes);
    arg("sinks", sinks);
    arg("bias", bias);
    arg("key_spans", key_spans);
    bind_dropout(arg);
    bind_mask(arg);
    arg("backend", backend);
    arg("max_sms", max_sms);
    arg.tensor_or_number("q_scale", "q_scale_number", q_scale);
    arg.tensor_or_number("k_scale", "k_scale_number", k_scale);
    arg.tensor_or_number("v_scale", "v_scale_number", v_scale);

    k = given_v ? given_k.value_or(Tensor{}) : given_k ? part_of(*given_k, 0, 2) : part_of(q, 1, 3);
    v = given_v ? *given_v : given_k ? part_of(*given_k, 1, 2) : part_of(q, 2, 3);
    if (!given_k && !given_v) q = part_of(q, 0, 3);
    for (Tensor* tensor : {&q, &k, &v}) *tensor = reordered(*tensor, axes());
  }
};

template <bool kTakesOut>
struct Forward : Arguments {
  bool for_backward = false;  // The backward pass needs the lse and its residual.
  bool return_lse = false;
  Tensor out;

  void bind(Binder& arg) {
    Arguments::bind(arg, [&] {
      arg("for_backward", for_backward);
      arg("return_lse", return_lse);
      if (kTakesOut) arg.output("out", out);
    });
  }
};

template <bool kTakesOut>
void forward(Call& call, const Forward<kTakesOut>& inputs) {
  const Tensor& q = inputs.q;
  run(inputs, (kTakesOut ? inputs.out : q).dtype,
      call.provider(q.device, [&]() -> AttentionOutputs {
        if (kTakesOut)
          return {reordered(inputs.out, inputs.axes()), add_lse_if(inputs.return_lse, call, q)};
        return {call.add_result_like(q, inputs.v.shape[-1], inputs.axes()),
                call.add_optional_lse(inputs.return_lse || inputs.for_backward, q),
                call.add_optional_lse(inputs.for_backward, q)};
      }));
}

struct Backward : AttentionBackwardInputs {
  Axes axes{};
  bool wants_sinks = false;

  void bind(Binder& arg) {
    Arguments shared;
    shared.bind(arg, [&] {
      arg("out", out);
      arg("lse", lse);
      arg("lse_residual", lse_residual.emplace());
      arg("grad_out", grad_out);
    });
    arg("grad_lse", grad_lse);
    arg("wants_bias", wants_bias_gradient);
    arg("wants_sinks", wants_sinks);

    forward = shared;
    deterministic = shared.deterministic.value_or(false);
    axes = shared.axes();
    for (Tensor* tensor : {&out, &grad_out}) *tensor = reordered(*tensor, axes);
  }
};

// An unwanted gradient is None. Those of stacked operands come apart.
void run_backward(Call& call, const Backward& inputs) {
  const AttentionInputs& forward = inputs.forward;
  const auto add_if = [&](bool is_wanted, const std::optional<Tensor>& input) {
    return is_wanted && input ? add_like(call, *input) : call.add_none();
  };
  const auto add = [&](const Tensor& input) {
    return call.add_result_like(input, input.shape[-1], inputs.axes);
  };
  run(inputs, call.provider(forward.q.device, [&] {
    return AttentionGradients{add(forward.q), add(forward.k), add(forward.v),
                              add_if(inputs.wants_sinks, forward.sinks),
                              add_if(inputs.wants_bias_gradient, forward.bias)};
  }));
}

struct Packing {
  Tensor keep;

  void bind(Binder& arg) { arg("keep", keep); }
};

void run_packing(Call& call, const Packing& inputs) {
  const Tensor& keep = inputs.keep;
  if (keep.shape.rank() != 4) throw std::invalid_argument("softfuse: keep must have four axes");
  const auto blocks = [&](int axis) {
    return (keep.shape[axis] + BlockMask::kSide - 1) / BlockMask::kSide;
  };
  const int64_t count = keep.shape[0] * keep.shape[1] * blocks(2) * blocks(3);
  pack_mask(keep,
            {.blocks = call.add_result({keep.shape[0], keep.shape[1], blocks(2), blocks(3)},
                                       DType::kInt32, keep.device),
             .bits = call.add_result({count, BlockMask::kWords}, DType::kInt64, keep.device)},
            call.context(keep.device));
}

const Registration kOperators[] = {
    define<run_packing>("pack_mask", "(Tensor, Tensor)"),
    define<forward<false>>("attention", "(Tensor, Tensor, Tensor)"),
    define<forward<true>>("attention_into", "Tensor"),
    // Python learns from these names which arguments have a gradient.
    define<run_backward>(
        "attention_backward",
        "(Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_sinks, Tensor grad_bias)"),
    define_explain<Forward<false>>("attention"),
};

}  // namespace
}  // namespace softfuse::binding
