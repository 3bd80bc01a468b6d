#include "ops/vocab/backward.h"

namespace softfuse::vocab {

BackwardPass::BackwardPass(const PassOverChunks& pass, Operands& head, const Upstream& upstream,
                           const Gradients& gradients)
    : PassOverChunks(pass),
      head_(head),
      source_{problem_, saved_, upstream,
              upstream.log_probs ? at<IdGradients>(layout_.id_gradients) : nullptr,
              converts_kept_logits(upstream)},
      gradients_(gradients) {}

void BackwardPass::write() {
  clear_rows_without_terms();
  if (plan_.token_blocks() == 0) return;
  plan_.early_blocks() > 0 ? write_after_early_blocks() : write_by_vocab_block();
}

// Each vocabulary block's rows of the weight's gradient are finished before the next begins, so
// only the hidden gradient needs sums that last. Token blocks that find no room come again.
void BackwardPass::write_by_vocab_block() {
  open({problem_.positions, &saved_.totals->tokens});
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
    round_sums(sums, tokens, by_token(gradients_.hidden, tokens));
  }
}

void BackwardPass::add_early_block(int token_block) {
  add_token_block(token_block);
  if (!problem_.wanted.hidden) return;
  const Extent tokens = tokens_of(token_block);
  run(HoldSums{held_rows(tokens, &control_->scaled_unit), hidden_sums(0)}, tokens.limit,
      problem_.hidden_size);
}

// The last block's GEMMs scale the running sums on their way, and round them.
void BackwardPass::write_after_early_blocks() {
  add_token_block(plan_.early_blocks());
  if (!problem_.wanted.hidden) return;
  const Extent last = tokens_of(plan_.early_blocks());
  round_sums(hidden_sums(0), last, by_token(gradients_.hidden, last));
  run(ScaleHeldRows{held_rows({last.first, last.count}, &control_->early_factor)}, last.first,
      problem_.hidden_size);
}

void BackwardPass::add_token_block(int token_block) {
  open(tokens_of(token_block));
  for (int vocab_block = 0; vocab_block < plan_.vocab_blocks(); ++vocab_block) {
    add_chunk(token_block, vocab_block, problem_.wanted.hidden ? hidden_sums(0) : Sums{},
              problem_.wanted.weight);
  }
}

void BackwardPass::open(const Extent& tokens) {
  constexpr float kLargestHalfEntry = 1 << 14;
  const bool is_half = plan_.abilities().head.format.dtype == DType::kFloat16;
  if (source_.id_gradients) {
    run(SumIdGradients{problem_, saved_, source_.upstream.log_probs,
                       at<IdGradients>(layout_.id_gradients)},
        problem_.positions, problem_.id_count);
  }
  run_for_segments(BoundGradients{source_, segments_, tokens});
  run(OpenBackward{segments_, tokens, source_.upstream, plan_.keeps_logits(),
                   plan_.early_blocks() > 0, may_redo(), is_half ? kLargestHalfEntry : 1,
                   problem_.rule.scale, control_},
      1);
}

void BackwardPass::clear_rows_without_terms() const {
  const auto clear = [&](const Rows& rows, int count, const int* token_at = nullptr) {
    if (rows) run(ClearRows{rows, token_at}, count, rows.first.width);
  };
  clear(gradients_.hidden, problem_.positions, saved_.token_at);
  clear(gradients_.shifted_off, gradients_.shifted_off_count);
  if (plan_.token_blocks() > 0) return;
  clear(gradients_.weight, problem_.vocab_size);
  clear(gradients_.bias, problem_.vocab_size);
}

void BackwardPass::add_chunk(int token_block, int vocab_block, const Sums& sums,
                             bool serves_vocab) {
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
  const GradientGemm of_weight = weight_gemm(token_block, chunk, logits, needed);
  if (sums && serves_weight) return multiply_both(of_hidden, of_weight);
  if (sums) multiply(of_hidden);
  if (serves_weight) multiply(of_weight);
}

GradientGemm BackwardPass::weight_gemm(int token_block, const Chunk& chunk, const Matrix& logits,
                                       const NeededTiles& needed) const {
  GradientGemm gemm{
      .logits = logits,
      .is_transposed = true,
      .right = head_.hidden(),
      .shape = {{logits.columns}, problem_.hidden_size, chunk.tokens, 1, needed.transposed()},
      .sums = weight_sums(),
      .adds = token_block > 0,
      .out = by_column(gradients_.weight, chunk.columns),
      .unit = &control_->scaled_unit};
  if (plan_.early_blocks() == 0) return gemm;
  const size_t first_sum = size_t{1} * chunk.columns.begin * problem_.hidden_size;
  gemm.running = {plan_.has_low_bytes() ? at<uint8_t>(layout_.low_bytes + first_sum) : nullptr,
                  gemm.adds ? &control_->early_factor : nullptr,
                  token_block < plan_.early_blocks()};
  if (gemm.adds && gemm.running.continue_after) gemm.shape.rows.count = &control_->rows_to_add;
  return gemm;
}

// The shorter tiles go last, where they fill the gaps that the longer ones leave.
void BackwardPass::multiply_both(const GradientGemm& a, const GradientGemm& b) const {
  const bool starts_with_a =
      a.shape.depth.limit / a.shape.splits >= b.shape.depth.limit / b.shape.splits;
  multiply(starts_with_a ? a : b);
  multiply(starts_with_a ? b : a, true);
}

void BackwardPass::write_logit_gradients(const Chunk& chunk, bool is_kept, const Matrix& logits,
                                         const NeededTiles& needed) {
  auto* const row_gradients = at<RowGradient>(layout_.row_gradients);
  if (const std::pair wanted(chunk.tokens.first, is_kept); wanted != written_gradients_) {
    written_gradients_ = wanted;
    run(WriteRowGradients{source_, control_, chunk.tokens, is_kept, row_gradients, row_factors()},
        logits.rows);
  }
  if (!may_redo()) return;
  const Extent tokens = is_kept ? to_redo(chunk.tokens) : chunk.tokens;
  is_kept ? head_.pack_tokens(tokens) : head_.open_tokens(tokens);
  if (problem_.has_teacher()) {
    return distillation_.write_gradients({tokens, chunk.columns}, is_kept, row_gradients, logits);
  }
  BackwardGemm gemm{head_.logit_gemm(tokens, logits), row_gradients,
                    static_cast<bool>(source_.upstream.entropy)};
  gemm.shape.of_result = needed;
  if (is_kept) gemm.keeps = &control_->kept_form_serves;
  multiply(gemm);
  if (is_kept && source_.converts) {
    const ConvertKept kernel{
        control_, chunk.tokens, needed, row_gradients, gemm.columns.class_weight, logits};
    run(kernel, kernel.items());
  }
  run(FixUpTargets{chunk, saved_.tokens, row_gradients, logits}, chunk.tokens.limit, 1);
  if (!source_.id_gradients) return;
  run(FixUpIds{problem_, saved_, source_.upstream.log_probs, source_.upstream.log_prob_results,
               control_, chunk, row_gradients, row_factors(), at<ListedId>(layout_.id_lists),
               logits},
      chunk.tokens.limit, problem_.id_count);
}

// The weight's GEMM takes the row factors with the hidden states. Other chunks' factors are 1.
void BackwardPass::scale_token_block(const Extent& tokens) {
  if (tokens.first == scaled_first_ && !may_redo()) return;
  head_.pack_tokens(tokens.first == scaled_first_ ? to_redo(tokens) : tokens, row_factors());
  scaled_first_ = tokens.first;
}

void BackwardPass::round_sums(const Sums& sums, const Extent& rows, const OrderedRows& out) const {
  const RoundSums kernel{sums, rows, &control_->scaled_unit, out};
  run(kernel, int64_t{rows.limit} * kernel.segments(), min(sums.pitch, RoundSums::kSegmentColumns));
}

void BackwardPass::round_vocab_gradients(int vocab_block) const {
  const Range columns = columns_of(vocab_block);
  const Extent rows{columns.size()};
  if (weight_sums()) round_sums(weight_sums(), rows, by_column(gradients_.weight, columns));
  if (problem_.wanted.bias) {
    run(RoundColumnSums{{bias_sums(), rows, &control_->scaled_unit,
                         by_column(gradients_.bias, columns)}},
        rows.limit);
  }
}

// Float16's are kept in a form that tensor cores cannot read. The gradients of smoothing and of the
// entropy are no multiples of the exponentials.
bool BackwardPass::converts_kept_logits(const Upstream& upstream) const {
  return !problem_.has_teacher() &&
         (plan_.abilities().head.format.dtype == DType::kFloat16 || problem_.smoothing > 0 ||
          (upstream.entropy && problem_.rule.softcap == 0));
}

// A divergence's kept gradients fail only where they are not finite, and its sum then is not.
bool BackwardPass::may_redo() const { return !problem_.has_teacher() || plan_.early_blocks() == 0; }

// Only the device knows whether a kept chunk must be computed again. If not, this has no rows.
Extent BackwardPass::to_redo(const Extent& tokens) const {
  return {tokens.limit, &control_->tokens_to_redo, tokens.first};
}

HeldRows BackwardPass::held_rows(const Extent& tokens, const float* factor) const {
  return {tokens, by_token(gradients_.hidden, tokens), at<float>(layout_.held_scales), factor};
}

Sums BackwardPass::hidden_sums(int place) const {
  Sums sums{at<float>(layout_.hidden_sums), plan_.chunking().chunk_tokens, plan_.pitch(),
            plan_.hidden_splits()};
  sums.data += int64_t{place} * sums.splits * sums.rows * sums.pitch;
  return sums;
}

Sums BackwardPass::weight_sums() const {
  if (!plan_.sums_weight_gradient()) return {};
  return {at<float>(layout_.weight_sums), plan_.chunking().chunk_columns, plan_.pitch()};
}

Sums BackwardPass::bias_sums() const {
  return {at<float>(layout_.bias_sums), plan_.chunking().chunk_columns, 1, kColumnSumSplits};
}

void run_backward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                  const Upstream& upstream, const Gradients& gradients) {
  const PassOverChunks pass(plan, memory, back_end);
  Operands head(pass);
  BackwardPass(pass, head, upstream, gradients).write();
}

}  // namespace softfuse::vocab
