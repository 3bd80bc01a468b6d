#include "ops/vocab/backward.h"

#include <utility>

#include "ops/vocab/pass.h"

namespace softfuse::loss {
namespace {

class BackwardPass : PassOverCells {
 public:
  BackwardPass(const Plan& plan, const Memory& memory, const BackEnd& back_end,
               const Upstream& upstream, const Gradients& gradients)
      : PassOverCells(plan, memory, back_end),
        source_{problem_, saved_, upstream},
        gradients_(gradients) {}

  // A chunk's rows of the weight's gradient are finished before the next chunk begins, so only the
  // hidden gradient needs sums that last. The blocks that there is no room for come again.
  void write() {
    open();
    if (plan_.blocks() == 0) return;
    const int summed_blocks = problem_.wants_word_gradient() ? plan_.cut().summed_blocks : 0;
    for (int chunk = 0; chunk < plan_.chunks() && problem_.wants_word_gradient(); ++chunk) {
      for (int block = 0; block < plan_.blocks(); ++block) {
        add_cell(block, chunk, block < summed_blocks ? hidden_sums(block) : Sums{}, true);
      }
      round_word_gradients(chunk);
    }
    for (int block = 0; block < plan_.blocks() && problem_.wanted.hidden; ++block) {
      const bool is_summed = block < summed_blocks;
      const Sums sums = hidden_sums(is_summed ? block : 0);
      for (int chunk = 0; chunk < plan_.chunks() && !is_summed; ++chunk) {
        add_cell(block, chunk, sums, false);
      }
      const Extent tokens = tokens_of(block);
      run(RoundSums{sums, tokens, &control_->scaled_unit, by_token(gradients_.hidden, tokens)},
          tokens.limit, problem_.width);
    }
  }

 private:
  void open() {
    constexpr float kLargestHalfEntry = 1 << 14;
    const bool is_half = plan_.abilities().format.dtype == DType::kFloat16;
    run_for_segments(BoundGradients{source_, segments_});
    run(OpenBackward{segments_, saved_.totals, plan_.keeps_logits(),
                     is_half ? kLargestHalfEntry : 1, problem_.rule.scale, control_},
        1);
    clear(gradients_.hidden, problem_.positions, saved_.token_at);
    clear(gradients_.shifted_off, gradients_.shifted_off_count);
    if (plan_.blocks() > 0) return;
    clear(gradients_.weight, problem_.words);
    clear(gradients_.bias, problem_.words);
  }

  void clear(const Rows& rows, int count, const int* token_at = nullptr) const {
    if (rows) run(ClearRows{rows, token_at}, count, rows.first.width);
  }

  Sums hidden_sums(int place) const {
    Sums sums{at<float>(layout_.hidden_sums), plan_.cut().block_tokens, plan_.pitch(),
              plan_.hidden_splits()};
    sums.data += int64_t{place} * sums.splits * sums.rows * sums.pitch;
    return sums;
  }

  Sums weight_sums() const {
    if (!plan_.sums_weight_gradient()) return {};
    return {at<float>(layout_.weight_sums), plan_.cut().chunk_columns, plan_.pitch()};
  }

  Sums bias_sums() const {
    return {at<float>(layout_.bias_sums), plan_.cut().chunk_columns, 1, kColumnSumSplits};
  }

  float* row_factors() const { return at<float>(layout_.row_factors); }

  void add_cell(int block, int chunk, const Sums& sums, bool serves_words) {
    const bool was_visited = problem_.wants_word_gradient() && !serves_words;
    const Plan::Slot slot = was_visited ? plan_.spare_slot() : plan_.slot_of(block, chunk);
    const Cell cell{tokens_of(block), columns_of(chunk)};
    const Matrix logits = logits_in(slot, chunk);
    const NeededSquares needed = squares_of(block, chunk);
    const bool serves_weight = serves_words && problem_.wanted.weight;
    open_chunk(chunk, false);
    write_logit_gradients(cell, slot.is_kept, logits, needed);
    if (slot.is_kept && serves_weight) scale_block(cell.tokens);

    if (serves_words && problem_.wanted.bias) {
      sum_columns({logits, cell.tokens, needed, row_factors(), bias_sums(), block > 0});
    }
    const GradientProduct of_hidden{
        .logits = logits,
        .right = weight(),
        .shape = {cell.tokens, problem_.width, {logits.columns}, sums.splits, needed},
        .row_factors = row_factors(),
        .sums = sums,
        .adds = chunk > 0};
    const GradientProduct of_weight{
        .logits = logits,
        .is_transposed = true,
        .right = hidden(),
        .shape = {{logits.columns}, problem_.width, cell.tokens, 1, needed.transposed()},
        .sums = weight_sums(),
        .adds = block > 0,
        .out = by_column(gradients_.weight, chunk),
        .unit = &control_->scaled_unit};
    if (sums && serves_weight) return multiply_both(of_hidden, of_weight);
    if (sums) multiply(of_hidden);
    if (serves_weight) multiply(of_weight);
  }

  // The shorter tiles go last, where they fill the gaps that the longer ones leave.
  void multiply_both(const GradientProduct& a, const GradientProduct& b) const {
    const bool starts_with_a =
        a.shape.depth.limit / a.shape.splits >= b.shape.depth.limit / b.shape.splits;
    multiply(starts_with_a ? a : b);
    multiply(starts_with_a ? b : a, true);
  }

  // Only the device knows whether a kept cell must be computed again. If not, this has no rows.
  Extent to_redo(const Extent& tokens) const {
    return {tokens.limit, &control_->tokens_to_redo, tokens.first};
  }

  void write_logit_gradients(const Cell& cell, bool is_kept, const Matrix& logits,
                             const NeededSquares& needed) {
    auto* const terms = at<Terms>(layout_.terms);
    if (const std::pair wanted(cell.tokens.first, is_kept); wanted != written_terms_) {
      written_terms_ = wanted;
      run(WriteTerms{source_, control_, cell.tokens, is_kept, terms, row_factors()}, logits.rows);
    }
    const Extent tokens = is_kept ? to_redo(cell.tokens) : cell.tokens;
    is_kept ? pack_block(tokens) : open_block(tokens);
    BackwardProduct product{logit_product(tokens, logits), terms,
                            static_cast<bool>(source_.upstream.entropy)};
    product.shape.of_result = needed;
    multiply(product);
    run(MendTargets{cell, saved_.tokens, terms, logits}, cell.tokens.limit, 1);
  }

  // The weight's product takes the row factors with the hidden states. Other cells' factors are 1.
  void scale_block(const Extent& tokens) {
    pack_block(tokens.first == scaled_first_ ? to_redo(tokens) : tokens, row_factors());
    scaled_first_ = tokens.first;
  }

  void round_word_gradients(int chunk) const {
    const Extent rows{columns_of(chunk).size()};
    const float* unit = &control_->scaled_unit;
    if (weight_sums()) {
      run(RoundSums{weight_sums(), rows, unit, by_column(gradients_.weight, chunk)}, rows.limit,
          problem_.width);
    }
    if (problem_.wanted.bias) {
      run(RoundColumnSums{{bias_sums(), rows, unit, by_column(gradients_.bias, chunk)}},
          rows.limit);
    }
  }

  GradientSource source_;
  const Gradients& gradients_;
  // Blocks go by their first token.
  std::pair<int, bool> written_terms_{kNone, false};
  int scaled_first_ = kNone;
};

}  // namespace

void run_backward(const Plan& plan, const Memory& memory, const BackEnd& back_end,
                  const Upstream& upstream, const Gradients& gradients) {
  BackwardPass(plan, memory, back_end, upstream, gradients).write();
}

}  // namespace softfuse::loss
