#include "ops/vocab/plan.h"
#include "ops/vocab/aux_kernels/divergence.h"
#include "ops/vocab/aux_kernels/ids.h"

#include <algorithm>

namespace softfuse::vocab {
namespace {

// Smoothing needs a softcap's slope apart from the exponential, and float16 lacks the range for a
// divergence's gradients until their unit is known.
bool can_keep_logits(const Problem& problem, const Abilities& abilities) {
  if (problem.has_teacher()) return abilities.head.format.dtype != DType::kFloat16;
  return problem.smoothing == 0 || problem.rule.softcap == 0;
}

}  // namespace

Plan::Plan(const Problem& problem, const Abilities& abilities, Pass pass, const Chunking& chunking)
    : problem_(&problem),
      abilities_(abilities),
      pass_(pass),
      chunking_(chunking),
      keeps_logits_(problem.may_keep_logits && problem.wants_gradient() &&
                    can_keep_logits(problem, abilities)),
      layout_(lay_out(pass)),
      workspace_(layout_.workspace) {
  if (!keeps_logits_ || chunking.has_early_blocks) return;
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
  if (chunking_.has_early_blocks)
    return {true, false, layout_.logits + vocab_block * chunk_bytes()};
  const int64_t chunk = problem_->wants_vocab_gradient()
                            ? int64_t{vocab_block} * token_blocks() + token_block
                            : int64_t{token_block} * vocab_blocks() + vocab_block;
  if (chunk >= kept_chunks()) return spare_buffer();
  if (chunk < chunking_.borrowed_buffers) {
    return {true, true, vocab_block_gradient_bytes() + chunk * borrowed_stride()};
  }
  return {true, false, layout_.logits + (chunk - chunking_.borrowed_buffers) * chunk_bytes()};
}

// A weight that is packed goes a vocabulary block at a time.
Plan::Stored Plan::stored(Pass pass) const {
  constexpr int kMaxTokens = 8 * kGemmTileSize;
  const int block = chunking_.chunk_columns;
  if (pass == Pass::kBackward || chunking_.whole_rows == 0) {
    return {std::min(chunking_.chunk_tokens, kMaxTokens), block, block};
  }
  const int columns = std::max(round_up(problem_->vocab_size, kGemmTileSize), block);
  const bool is_in_place =
      abilities_.head.reads_weight_in_place && abilities_.teacher.reads_weight_in_place;
  return {std::min(chunking_.chunk_tokens, chunking_.whole_rows), columns,
          is_in_place ? columns : block};
}

// The control block and the logits come first, so that both passes find them in the same place.
Layout Plan::lay_out(Pass pass) const {
  const Problem& problem = *problem_;
  const size_t tokens = chunking_.chunk_tokens;
  const size_t columns = chunking_.chunk_columns;
  const bool has_both = chunking_.has_early_blocks;
  if (has_both) pass = Pass::kForward;
  const Stored stored = this->stored(pass);
  const size_t column_data_bytes = (size_t{kGemmTileSize} + stored.gemm_columns) * sizeof(float);
  const size_t summed_row_bytes = pitch() * sizeof(float);

  Layout layout{};
  const auto reserve = [&](bool is_needed, size_t bytes) {
    return layout.workspace.reserve(is_needed ? bytes : 0);
  };
  const auto reserve_head = [&](const Head& head, const HeadForm& form) {
    const size_t row_bytes =
        round_up<size_t>(head.hidden_size, kPanelColumns) * form.format.bytes();
    return HeadLayout{
        reserve(true, tokens * row_bytes),
        reserve(!form.reads_weight_in_place, columns * row_bytes),
        reserve(head.rule.has_bias, column_data_bytes),
        reserve(problem.has_teacher(),
                sizeof(float) * std::min(stored.tokens, problem.positions) * stored.columns)};
  };
  layout.control = reserve(true, sizeof(Control));
  layout.logits = reserve(true, logit_bytes());
  layout.segments = reserve(true, kMaxSegments * sizeof(SegmentSum));
  layout.head = reserve_head(problem, abilities_.head);
  if (problem.has_teacher()) layout.teacher = reserve_head(problem.teacher, abilities_.teacher);
  layout.class_weight = reserve(has_class_weights(pass), column_data_bytes);
  if (pass == Pass::kForward) {
    const int narrowest =
        std::min(abilities_.head.tile_columns,
                 problem.has_teacher() ? abilities_.teacher.tile_columns : INT_MAX);
    const size_t tiles =
        (problem.has_teacher() ? stored.tokens : tokens) * ceil_div(stored.gemm_columns, narrowest);
    layout.vocab_id = reserve(problem.wants_argmax, column_data_bytes);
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
    layout.targets = reserve(problem.has_ids(), problem.positions * sizeof(int));
    layout.teacher_tokens = reserve(problem.has_teacher(), problem.positions * sizeof(Token));
    layout.divergence_sums = reserve(problem.has_teacher(),
                                     sizeof(DivergenceSums<double>) * stored.tokens *
                                         ceil_div<size_t>(columns, CompareLogits::kSegmentColumns));
  }
  if (has_both) {
    layout.low_bytes =
        reserve(has_low_bytes(), size_t{1} * problem.vocab_size * problem.hidden_size);
    layout.held_scales = reserve(problem.wanted.hidden, problem.positions * sizeof(float));
  }
  if (pass == Pass::kBackward || has_both) {
    layout.row_gradients = reserve(true, tokens * sizeof(RowGradient));
    layout.row_factors = reserve(true, tokens * sizeof(float));
    layout.hidden_sums =
        reserve(true, tokens * chunking_.summed_blocks * hidden_splits() * summed_row_bytes);
    layout.weight_sums = reserve(sums_weight_gradient(), columns * summed_row_bytes);
    layout.bias_sums = reserve(problem.wanted.bias, kColumnSumSplits * columns * sizeof(float));
    layout.id_gradients = reserve(problem.id_count > 1, problem.positions * sizeof(IdGradients));
    layout.id_lists = reserve(problem.id_count > 1, tokens * problem.id_count * sizeof(ListedId));
  }
  return layout;
}

std::string Plan::describe() const {
  const int64_t chunks = int64_t{token_blocks()} * vocab_blocks();
  std::string reason =
      text("The logits come in ", chunks, " chunks of up to ", chunking_.chunk_tokens,
           " tokens by ", chunking_.chunk_columns, " vocabulary entries.");
  if (chunking_.has_early_blocks) {
    reason +=
        text(" The forward pass differentiates ", early_blocks(), " of the ", token_blocks(),
             " blocks of tokens and keeps the logits of the last, so none are computed again.");
  } else if (problem_->wants_gradient()) {
    reason +=
        text(" The forward pass keeps ", kept_chunks(), " of them, ", chunking_.borrowed_buffers,
             " in the weight's gradient, and the backward pass computes the rest again.");
  }
  if (problem_->wanted.hidden && problem_->wants_vocab_gradient() && !chunking_.has_early_blocks &&
      chunking_.summed_blocks < token_blocks()) {
    reason += text(" For lack of room to sum the hidden gradient, it does so twice for ",
                   token_blocks() - chunking_.summed_blocks, " of the ", token_blocks(),
                   " blocks of tokens.");
  }
  if (!abilities_.head.reads_weight_in_place) reason += " The weight is copied a chunk at a time.";
  if (problem_->has_teacher() && !abilities_.teacher.reads_weight_in_place) {
    reason += " The teacher's weight is copied a chunk at a time.";
  }
  return reason;
}

std::string Plan::describe_stored() const {
  if (!problem_->has_teacher()) return "";
  const Stored own = stored(Pass::kForward);
  if (own.columns >= problem_->vocab_size) {
    return text(" The forward pass compares whole rows of logits, ", own.tokens,
                " tokens at a time.");
  }
  return " For lack of room for whole rows of logits, the forward pass computes them again to "
         "compare them.";
}

}  // namespace softfuse::vocab
