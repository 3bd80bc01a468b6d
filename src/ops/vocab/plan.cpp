#include "ops/vocab/plan.h"

#include <algorithm>

#include "base/errors.h"

namespace softfuse::loss {

// Float16 lacks the range for unnormalised exponentials, and smoothing is no multiple of them.
Plan::Plan(const Problem& problem, const Abilities& abilities, Pass pass, const Cut& cut)
    : problem_(&problem),
      abilities_(abilities),
      cut_(cut),
      keeps_logits_(problem.may_keep_logits && problem.wants_gradient() && problem.smoothing == 0 &&
                    abilities.format.dtype != DType::kFloat16),
      layout_(lay_out(pass)),
      workspace_(layout_.workspace) {
  if (!keeps_logits_) return;
  const Layout other = lay_out(pass == Pass::kForward ? Pass::kBackward : Pass::kForward);
  if (other.workspace.bytes() > workspace_.bytes()) workspace_ = other.workspace;
}

Plan Plan::for_backward() const {
  if (keeps_logits_) return {*problem_, abilities_, Pass::kBackward, cut_};
  return choose(*problem_, abilities_, Pass::kBackward);
}

// With few tokens the hidden gradient has few tiles, each as deep as the chunk.
int Plan::hidden_splits() const {
  constexpr int kLeastDepth = 8 * kSquare;
  const int tiles = cut_.block_tokens / kSquare * ceil_div(problem_->width, kSquare);
  return std::max(std::min(2 * abilities_.workers / tiles, cut_.chunk_columns / kLeastDepth), 1);
}

bool Plan::sums_weight_gradient() const {
  return problem_->wanted.weight && (blocks() > 1 || !abilities_.rounds_in_product);
}

size_t Plan::cell_bytes() const {
  return size_t{1} * cut_.block_tokens * cut_.chunk_columns * abilities_.format.bytes();
}

size_t Plan::chunk_gradient_bytes() const {
  return size_t{1} * cut_.chunk_columns * problem_->width * size_of(problem_->weight.first.dtype);
}

// Borrowed slots begin after the first chunk's rows of the gradient, and lie this far apart. So the
// rows of a chunk never reach a cell that is yet to be read.
size_t Plan::borrowed_stride() const {
  const auto share = ceil_div<size_t>(chunk_gradient_bytes(), std::max(blocks(), 1));
  return std::max(cell_bytes(), round_up<size_t>(share, kSquare));
}

int64_t Plan::kept_cells() const {
  const int64_t slots = int64_t{cut_.borrowed_slots} + cut_.logit_slots;
  return keeps_logits_ ? std::min(slots, int64_t{blocks()} * chunks()) : 0;
}

Plan::Slot Plan::slot_of(int block, int chunk) const {
  const int64_t cell = problem_->wants_word_gradient() ? int64_t{chunk} * blocks() + block
                                                       : int64_t{block} * chunks() + chunk;
  if (cell >= kept_cells()) return spare_slot();
  if (cell < cut_.borrowed_slots) {
    return {true, true, chunk_gradient_bytes() + cell * borrowed_stride()};
  }
  return {true, false, layout_.logits + (cell - cut_.borrowed_slots) * cell_bytes()};
}

// The control block and the logits come first, so that both passes find them in the same place.
Layout Plan::lay_out(Pass pass) const {
  const Problem& problem = *problem_;
  const size_t tokens = cut_.block_tokens;
  const size_t columns = cut_.chunk_columns;
  const size_t packed_row_bytes =
      round_up<size_t>(problem.width, kPanelColumns) * abilities_.format.bytes();
  const size_t column_data_bytes = (columns + kSquare) * sizeof(float);
  const size_t summed_row_bytes = pitch() * sizeof(float);

  Layout layout{};
  const auto reserve = [&](bool is_needed, size_t bytes) {
    return layout.workspace.reserve(is_needed ? bytes : 0);
  };
  layout.control = reserve(true, sizeof(Control));
  layout.logits = reserve(true, cut_.logit_slots * cell_bytes());
  layout.segments = reserve(true, kMostSegments * sizeof(SegmentSum));
  layout.hidden = reserve(true, tokens * packed_row_bytes);
  layout.weight = reserve(!abilities_.reads_weight_in_place, columns * packed_row_bytes);
  layout.bias = reserve(problem.rule.has_bias, column_data_bytes);
  layout.class_weight = reserve(problem.smoothing > 0, column_data_bytes);
  if (pass == Pass::kForward) {
    const size_t tiles = tokens * ceil_div(cut_.chunk_columns, abilities_.tile_columns);
    layout.word = reserve(problem.wants_stats, column_data_bytes);
    layout.tile_sums = reserve(true, tiles * sizeof(TileSum));
    layout.tile_extras = reserve(has_extras(), tiles * sizeof(TileExtras));
    layout.token_extras = reserve(has_extras(), problem.positions * sizeof(TokenExtras));
    layout.hidden_totals =
        reserve(problem.is_filtered(), (kColumnSumSplits + 1) * summed_row_bytes);
    const size_t sorted = std::max(problem.words, problem.positions);
    layout.keys = reserve(problem.is_filtered(), sorted * sizeof(float));
    layout.spare_keys = reserve(problem.is_filtered(), sorted * sizeof(float));
    layout.items_to_sort = reserve(problem.is_filtered(), sorted * sizeof(int));
    layout.position_order = reserve(problem.is_filtered(), problem.positions * sizeof(int));
    layout.sort = reserve(problem.is_filtered(), abilities_.sort_bytes);
  } else {
    layout.terms = reserve(true, tokens * sizeof(Terms));
    layout.row_factors = reserve(true, tokens * sizeof(float));
    layout.hidden_sums =
        reserve(true, tokens * cut_.summed_blocks * hidden_splits() * summed_row_bytes);
    layout.weight_sums = reserve(sums_weight_gradient(), columns * summed_row_bytes);
    layout.bias_sums = reserve(problem.wanted.bias, kColumnSumSplits * columns * sizeof(float));
  }
  return layout;
}

std::string Plan::describe() const {
  const int64_t cells = int64_t{blocks()} * chunks();
  std::string reason = text("The logits come in ", cells, " cells of up to ", cut_.block_tokens,
                            " tokens by ", cut_.chunk_columns, " words.");
  if (problem_->wants_gradient()) {
    reason += text(" The forward pass keeps ", kept_cells(), " of them, ", cut_.borrowed_slots,
                   " in the weight's gradient, and the backward pass computes the rest again.");
  }
  if (problem_->wanted.hidden && problem_->wants_word_gradient() && cut_.summed_blocks < blocks()) {
    reason += text(" For lack of room to sum the hidden gradient, it does so twice for ",
                   blocks() - cut_.summed_blocks, " of the ", blocks(), " blocks of tokens.");
  }
  if (!abilities_.reads_weight_in_place) reason += " The weight is copied a chunk at a time.";
  return reason;
}

}  // namespace softfuse::loss
