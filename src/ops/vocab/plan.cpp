#include "ops/vocab/plan.h"

#include <algorithm>

namespace softfuse::vocab {

// Float16 lacks the range for unnormalised exponentials, and smoothing is no multiple of them.
Plan::Plan(const Problem& problem, const Abilities& abilities, Pass pass, const Chunking& chunking)
    : problem_(&problem),
      abilities_(abilities),
      chunking_(chunking),
      keeps_logits_(problem.may_keep_logits && problem.wants_gradient() && problem.smoothing == 0 &&
                    abilities.format.dtype != DType::kFloat16),
      layout_(lay_out(pass)),
      workspace_(layout_.workspace) {
  if (!keeps_logits_) return;
  const Layout other = lay_out(pass == Pass::kForward ? Pass::kBackward : Pass::kForward);
  if (other.workspace.bytes() > workspace_.bytes()) workspace_ = other.workspace;
}

Plan Plan::for_backward() const {
  if (keeps_logits_) return {*problem_, abilities_, Pass::kBackward, chunking_};
  return choose(*problem_, abilities_, Pass::kBackward);
}

// Borrowed buffers begin after the first vocabulary block's rows of the gradient, and lie this far
// apart. So those rows never reach a chunk that is yet to be read.
size_t Plan::borrowed_stride() const {
  const auto share = ceil_div<size_t>(vocab_block_gradient_bytes(), std::max(token_blocks(), 1));
  return std::max(chunk_bytes(), round_up<size_t>(share, kGemmTileSize));
}

Plan::Buffer Plan::buffer_of(int token_block, int vocab_block) const {
  const int64_t chunk = problem_->wants_vocab_gradient()
                            ? int64_t{vocab_block} * token_blocks() + token_block
                            : int64_t{token_block} * vocab_blocks() + vocab_block;
  if (chunk >= kept_chunks()) return spare_buffer();
  if (chunk < chunking_.borrowed_buffers) {
    return {true, true, vocab_block_gradient_bytes() + chunk * borrowed_stride()};
  }
  return {true, false, layout_.logits + (chunk - chunking_.borrowed_buffers) * chunk_bytes()};
}

// The control block and the logits come first, so that both passes find them in the same place.
Layout Plan::lay_out(Pass pass) const {
  const Problem& problem = *problem_;
  const size_t tokens = chunking_.chunk_tokens;
  const size_t columns = chunking_.chunk_columns;
  const size_t packed_row_bytes =
      round_up<size_t>(problem.hidden_size, kPanelColumns) * abilities_.format.bytes();
  const size_t column_data_bytes = (columns + kGemmTileSize) * sizeof(float);
  const size_t summed_row_bytes = pitch() * sizeof(float);

  Layout layout{};
  const auto reserve = [&](bool is_needed, size_t bytes) {
    return layout.workspace.reserve(is_needed ? bytes : 0);
  };
  layout.control = reserve(true, sizeof(Control));
  layout.logits = reserve(true, chunking_.logit_buffers * chunk_bytes());
  layout.segments = reserve(true, kMaxSegments * sizeof(SegmentSum));
  layout.hidden = reserve(true, tokens * packed_row_bytes);
  layout.weight = reserve(!abilities_.reads_weight_in_place, columns * packed_row_bytes);
  layout.bias = reserve(problem.rule.has_bias, column_data_bytes);
  layout.class_weight = reserve(problem.smoothing > 0, column_data_bytes);
  if (pass == Pass::kForward) {
    const size_t tiles = tokens * ceil_div(chunking_.chunk_columns, abilities_.tile_columns);
    layout.vocab_id = reserve(problem.wants_stats, column_data_bytes);
    layout.tile_sums = reserve(true, tiles * sizeof(TileSum));
    layout.tile_extras = reserve(has_extras(), tiles * sizeof(TileExtras));
    layout.token_extras = reserve(has_extras(), problem.positions * sizeof(TokenExtras));
    layout.hidden_totals =
        reserve(problem.is_filtered(), (kColumnSumSplits + 1) * summed_row_bytes);
    const size_t sorted = std::max(problem.vocab_size, problem.positions);
    layout.keys = reserve(problem.is_filtered(), sorted * sizeof(float));
    layout.spare_keys = reserve(problem.is_filtered(), sorted * sizeof(float));
    layout.items_to_sort = reserve(problem.is_filtered(), sorted * sizeof(int));
    layout.position_order = reserve(problem.is_filtered(), problem.positions * sizeof(int));
    layout.sort = reserve(problem.is_filtered(), abilities_.sort_bytes);
  } else {
    layout.row_gradients = reserve(true, tokens * sizeof(RowGradient));
    layout.row_factors = reserve(true, tokens * sizeof(float));
    layout.hidden_sums =
        reserve(true, tokens * chunking_.summed_blocks * hidden_splits() * summed_row_bytes);
    layout.weight_sums = reserve(sums_weight_gradient(), columns * summed_row_bytes);
    layout.bias_sums = reserve(problem.wanted.bias, kColumnSumSplits * columns * sizeof(float));
  }
  return layout;
}

std::string Plan::describe() const {
  const int64_t chunks = int64_t{token_blocks()} * vocab_blocks();
  std::string reason =
      text("The logits come in ", chunks, " chunks of up to ", chunking_.chunk_tokens,
           " tokens by ", chunking_.chunk_columns, " vocabulary entries.");
  if (problem_->wants_gradient()) {
    reason +=
        text(" The forward pass keeps ", kept_chunks(), " of them, ", chunking_.borrowed_buffers,
             " in the weight's gradient, and the backward pass computes the rest again.");
  }
  if (problem_->wanted.hidden && problem_->wants_vocab_gradient() &&
      chunking_.summed_blocks < token_blocks()) {
    reason += text(" For lack of room to sum the hidden gradient, it does so twice for ",
                   token_blocks() - chunking_.summed_blocks, " of the ", token_blocks(),
                   " blocks of tokens.");
  }
  if (!abilities_.reads_weight_in_place) reason += " The weight is copied a chunk at a time.";
  return reason;
}

}  // namespace softfuse::vocab
