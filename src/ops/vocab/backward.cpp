// The backward pass, on any back end.
#include <utility>

#include "ops/vocab/distillation.h"

namespace softfuse::vocab {
namespace {

class BackwardPass : PassOverChunks {
 public:
  BackwardPass(const Plan& plan, const Memory& memory, const BackEnd& back_end,
               const Upstream& upstream, const Gradients& gradients)
      : PassOverChunks(plan, memory, back_end),
        source_{problem_, saved_, upstream,
                upstream.log_probs ? at<IdGradients>(layout_.id_gradients) : nullptr},
        gradients_(gradients) {}

  // Each vocabulary block's rows of the weight's gradient are finished before the next begins, so
  // only the hidden gradient needs sums that last. Token blocks that find no room come again.
  void write() {
    open();
    if (plan_.token_blocks() == 0) return;
    const int summed_blocks = problem_.wants_vocab_gradient() ? plan_.chunking().summed_blocks : 0;
    for (int vocab_block = 0; vocab_block < plan_.vocab_blocks() && problem_.wants_vocab_gradient();
         ++vocab_block) {
      for (int token_block = 0; token_block < plan_.token_blocks(); ++token_block) {
        add_chunk(token_block, vocab_block,
                  token_block < summed_blocks ? hidden_sums(token_block) : Sums{}, true);
      }
      round_vocab_gradients(vocab_block);
    }
    for (int token_block = 0; token_block < plan_.token_blocks() && problem_.wanted.hidden;
         ++token_block) {
      const bool is_summed = token_block < summed_blocks;
      const Sums sums = hidden_sums(is_summed ? token_block : 0);
      for (int vocab_block = 0; vocab_block < plan_.vocab_blocks() && !is_summed; ++vocab_block) {
        add_chunk(token_block, vocab_block, sums, false);
      }
      const Extent tokens = tokens_of(token_block);
      run(RoundSums{sums, tokens, &control_->scaled_unit, by_token(gradients_.hidden, tokens)},
          tokens.limit, problem_.hidden_size);
    }
  }

 private:
  void open() {
    constexpr float kLargestHalfEntry = 1 << 14;
    const bool is_half = plan_.abilities().head.format.dtype == DType::kFloat16;
    if (source_.id_gradients) {
      run(SumIdGradients{problem_, saved_, source_.upstream.log_probs,
                         at<IdGradients>(layout_.id_gradients)},
          problem_.positions, problem_.id_count);
    }
    run_for_segments(BoundGradients{source_, segments_});
    run(OpenBackward{segments_, saved_.totals, plan_.keeps_logits(),
                     is_half ? kLargestHalfEntry : 1, problem_.rule.scale, control_},
        1);
    clear(gradients_.hidden, problem_.positions, saved_.token_at);
    clear(gradients_.shifted_off, gradients_.shifted_off_count);
    if (plan_.token_blocks() > 0) return;
    clear(gradients_.weight, problem_.vocab_size);
    clear(gradients_.bias, problem_.vocab_size);
  }

  void clear(const Rows& rows, int count, const int* token_at = nullptr) const {
    if (rows) run(ClearRows{rows, token_at}, count, rows.first.width);
  }

  Sums hidden_sums(int place) const {
    Sums sums{at<float>(layout_.hidden_sums), plan_.chunking().chunk_tokens, plan_.pitch(),
              plan_.hidden_splits()};
    sums.data += int64_t{place} * sums.splits * sums.rows * sums.pitch;
    return sums;
  }

  Sums weight_sums() const {
    if (!plan_.sums_weight_gradient()) return {};
    return {at<float>(layout_.weight_sums), plan_.chunking().chunk_columns, plan_.pitch()};
  }

  Sums bias_sums() const {
    return {at<float>(layout_.bias_sums), plan_.chunking().chunk_columns, 1, kColumnSumSplits};
  }

  float* row_factors() const { return at<float>(layout_.row_factors); }

  void add_chunk(int token_block, int vocab_block, const Sums& sums, bool serves_vocab) {
    const bool was_visited = problem_.wants_vocab_gradient() && !serves_vocab;
    const Plan::Buffer buffer =
        was_visited ? plan_.spare_buffer() : plan_.buffer_of(token_block, vocab_block);
    const Chunk chunk{tokens_of(token_block), columns_of(vocab_block)};
    const Matrix logits = logits_in(buffer, vocab_block);
    const NeededTiles needed = needed_tiles_of(token_block, vocab_block);
    const bool serves_weight = serves_vocab && problem_.wanted.weight;
    head_.open_columns(chunk.columns);
    write_logit_gradients(chunk, buffer.is_kept, logits, needed);
    if (buffer.is_kept && serves_weight) scale_token_block(chunk.tokens);

    if (serves_vocab && problem_.wanted.bias) {
      sum_columns({logits, chunk.tokens, needed, row_factors(), bias_sums(), token_block > 0});
    }
    const GradientGemm of_hidden{
        .logits = logits,
        .right = head_.weight(),
        .shape = {chunk.tokens, problem_.hidden_size, {logits.columns}, sums.splits, needed},
        .row_factors = row_factors(),
        .sums = sums,
        .adds = vocab_block > 0};
    const GradientGemm of_weight{
        .logits = logits,
        .is_transposed = true,
        .right = head_.hidden(),
        .shape = {{logits.columns}, problem_.hidden_size, chunk.tokens, 1, needed.transposed()},
        .sums = weight_sums(),
        .adds = token_block > 0,
        .out = by_column(gradients_.weight, chunk.columns),
        .unit = &control_->scaled_unit};
    if (sums && serves_weight) return multiply_both(of_hidden, of_weight);
    if (sums) multiply(of_hidden);
    if (serves_weight) multiply(of_weight);
  }

  // The shorter tiles go last, where they fill the gaps that the longer ones leave.
  void multiply_both(const GradientGemm& a, const GradientGemm& b) const {
    const bool starts_with_a =
        a.shape.depth.limit / a.shape.splits >= b.shape.depth.limit / b.shape.splits;
    multiply(starts_with_a ? a : b);
    multiply(starts_with_a ? b : a, true);
  }

  // Only the device knows whether a kept chunk must be computed again. If not, this has no rows.
  Extent to_redo(const Extent& tokens) const {
    return {tokens.limit, &control_->tokens_to_redo, tokens.first};
  }

  void write_logit_gradients(const Chunk& chunk, bool is_kept, const Matrix& logits,
                             const NeededTiles& needed) {
    auto* const row_gradients = at<RowGradient>(layout_.row_gradients);
    if (const std::pair wanted(chunk.tokens.first, is_kept); wanted != written_gradients_) {
      written_gradients_ = wanted;
      run(WriteRowGradients{source_, control_, chunk.tokens, is_kept, row_gradients, row_factors()},
          logits.rows);
    }
    const Extent tokens = is_kept ? to_redo(chunk.tokens) : chunk.tokens;
    is_kept ? head_.pack_tokens(tokens) : head_.open_tokens(tokens);
    if (problem_.has_teacher()) {
      return distillation_.write_gradients({tokens, chunk.columns}, is_kept, row_gradients, logits);
    }
    BackwardGemm gemm{head_.logit_gemm(tokens, logits), row_gradients,
                      static_cast<bool>(source_.upstream.entropy)};
    gemm.shape.of_result = needed;
    multiply(gemm);
    run(FixUpTargets{chunk, saved_.tokens, row_gradients, logits}, chunk.tokens.limit, 1);
    if (!source_.id_gradients) return;
    run(FixUpIds{problem_, saved_, source_.upstream.log_probs, source_.upstream.log_prob_results,
                 control_, chunk, row_gradients, row_factors(), at<ListedId>(layout_.id_lists),
                 logits},
        chunk.tokens.limit, problem_.id_count);
  }

  // The weight's GEMM takes the row factors with the hidden states. Other chunks' factors are 1.
  void scale_token_block(const Extent& tokens) {
    head_.pack_tokens(tokens.first == scaled_first_ ? to_redo(tokens) : tokens, row_factors());
    scaled_first_ = tokens.first;
  }

  void round_vocab_gradients(int vocab_block) const {
    const Range columns = columns_of(vocab_block);
    const Extent rows{columns.size()};
    const float* unit = &control_->scaled_unit;
    if (weight_sums()) {
      run(RoundSums{weight_sums(), rows, unit, by_column(gradients_.weight, columns)}, rows.limit,
          problem_.hidden_size);
    }
    if (problem_.wanted.bias) {
      run(RoundColumnSums{{bias_sums(), rows, unit, by_column(gradients_.bias, columns)}},
          rows.limit);
    }
  }

  Operands head_{*this};
  Distillation distillation_{*this, head_};
  GradientSource source_;
  const Gradients& gradients_;
  // Token blocks go by their first token.
  std::pair<int, bool> written_gradients_{kNone, false};
  int scaled_first_ = kNone;
};

}  // namespace

void run_backward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                  const Upstream& upstream, const Gradients& gradients) {
  BackwardPass(plan, memory, back_end, upstream, gradients).write();
}

}  // namespace softfuse::vocab
