// The entry points of a uniform step: it makes its index tensors, writes the cache, and attends.
#include "ops/kv_cache/uniform_step.h"

#include "api/forward_call.h"
#include "ops/kv_cache/checks.h"

namespace softfuse {
namespace {

int per_sequence(const Argument& tokens, int sequences) {
  const int count = tokens.count(0, "token count");
  require(sequences > 0 ? count % sequences == 0 : count == 0, tokens.name(), " has ", count,
          " tokens; they must divide evenly among the ", sequences, " sequences");
  return count / max(sequences, 1);
}

class Step {
 public:
  explicit Step(const UniformStep& step) : step_(step), attention_(step.attention) {
    const Argument q("q", attention_.q);
    const Argument k_cache("k_cache", attention_.k_cache);
    q.has_type(kHalfTypes).has_rank(3, "[Tq, Hq, D]");
    check_caches(k_cache, Argument("v_cache", attention_.v_cache), q);
    require(0 <= step.sequences && step.sequences < kMaxTokens, "sequences is ", step.sequences,
            "; it must be from 0 to ", kMaxTokens - 1);
    require(step.k.has_value() == step.v.has_value(), "only ", step.k ? 'k' : 'v',
            " is given; new tokens need both k and v");
    const auto sequences = static_cast<int>(step.sequences);
    indices_.sequences = sequences;
    attention_.max_seqlen_q = indices_.queries = per_sequence(q, sequences);
    if (step.k) {
      indices_.new_tokens =
          per_sequence(Argument("k", *step.k).has_rank(3, "[T, Hkv, D]"), sequences);
    }
    if (const auto* lengths = std::get_if<Tensor>(&step.cache_seqlens)) {
      const Argument cached("cache_seqlens", *lengths);
      cached.has_type(kIndexTypes).is_beside(q).has_shape({sequences}, "[B]");
      indices_.cached = cached.view<1>();
    } else {
      indices_.cached_by_all = std::get<int64_t>(step.cache_seqlens);
    }
    if (!step.block_table) {
      require(sequences <= k_cache->shape[0], "k_cache has ", k_cache->shape[0],
              " sequences; it must have at least q's ", sequences);
    } else if (Tensor& table = attention_.block_table = *step.block_table;
               table.shape.rank() == 1) {
      table.shape = {table.shape[0], 1};
      table.strides = {table.strides[0], 1};
    }
  }

  void run(const Provider<AttentionOutputs>& provide) {
    // Planning reads no tensor, but each needs an address.
    auto* memory = reinterpret_cast<int64_t*>(this);
    place_indices(memory);
    ForwardCall call(check_paged_inputs(attention_), attention_);
    call.plan->workspace.reserve(memory,
                                 (size_t{3} + indices_.new_tokens) * indices_.sequences + 1);
    const AttentionOutputs outputs = provide(call.workspace_bytes(), call.context);
    call.plan->workspace.place(call.context);
    place_indices(memory);
    call.problem = check_paged_inputs(attention_);
    const AttentionResults results = check_paged_outputs(attention_, outputs);

    indices_.pages = call.problem.pages;
    if (!step_.block_table) indices_.pages.ids = {};
    indices_.capacity = call.problem.batch.keys.tokens;
    call.run_rows(&indices_, call.context);
    if (step_.k && step_.v) {
      // A call that raises must leave the cache as it was.
      check_indices(call.problem, call.device(), call.context);
      write_kv_cache({*step_.k, *step_.v, attention_.k_cache, attention_.v_cache,
                      index_tensor(indices_.slots, {step_.k->shape[0]}), attention_.k_scale,
                      attention_.v_scale},
                     call.context);
    }
    call.run(results);
  }

 private:
  Tensor index_tensor(int64_t* data, const Dims& shape) const {
    return Tensor::contiguous(data, DType::kInt64, shape, attention_.q.device);
  }

  void place_indices(int64_t* memory) {
    const int sequences = indices_.sequences;
    indices_.query_offsets = memory;
    indices_.lengths = indices_.query_offsets + sequences + 1;
    indices_.own_pages = indices_.lengths + sequences;
    indices_.slots = indices_.own_pages + sequences;
    attention_.cu_seqlens_q = index_tensor(indices_.query_offsets, {sequences + 1});
    attention_.seqlens_k = index_tensor(indices_.lengths, {sequences});
    if (!step_.block_table)
      attention_.block_table = index_tensor(indices_.own_pages, {sequences, 1});
  }

  const UniformStep& step_;
  PagedAttentionInputs attention_;
  StepIndices indices_;
};

}  // namespace

void run(const UniformStep& step, const Provider<AttentionOutputs>& provide) {
  Step(step).run(provide);
}

}  // namespace softfuse
