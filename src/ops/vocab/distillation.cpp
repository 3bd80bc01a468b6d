#include "ops/vocab/distillation.h"

namespace softfuse::vocab {
namespace {

Matrix rows_of(Matrix matrix, int first, int most) {
  matrix.data += first * matrix.row_bytes;
  matrix.rows = min(matrix.rows - first, most);
  return matrix;
}

}  // namespace

void Distillation::for_each_group(const Extent& tokens, auto visit) const {
  for (int row = 0; row < tokens.limit; row += stored_.tokens) {
    visit(Group{{min(stored_.tokens, tokens.limit - row), tokens.count, tokens.first + row}, row});
  }
}

void Distillation::open_tokens(TokenExtras* extras) const {
  pass_.run(OpenTokenPairs{pass_.saved(), teacher_tokens(), extras}, plan_.problem().positions);
}

void Distillation::compare(int token_block, TokenExtras* extras) {
  const Extent tokens = pass_.tokens_of(token_block);
  student_.open_tokens(tokens);
  teacher_.open_tokens(tokens);
  auto* const sums = pass_.at<DivergenceSums<double>>(plan_.layout().divergence_sums);
  const int segments = ceil_div(pass_.columns_of(0).size(), CompareLogits::kSegmentColumns);
  const bool is_forward = plan_.problem().divergence.is_forward();

  for_each_group(tokens, [&](const Group& group) {
    const auto kept_rows = [&](int vocab_block) {
      const Plan::Buffer buffer = plan_.buffer_of(token_block, vocab_block);
      if (!buffer.is_kept) return Matrix{};
      return rows_of(pass_.logits_in(buffer, vocab_block), group.first_row, stored_.tokens);
    };
    find_lses(group, extras);
    for (int vocab_block = 0; vocab_block < plan_.vocab_blocks(); ++vocab_block) {
      CompareLogits kernel = comparing(group, pass_.columns_of(vocab_block));
      kernel.sums = sums;
      kernel.sum_pitch = segments;
      kernel.adds = vocab_block > 0;
      if (is_forward) kernel.out = kept_rows(vocab_block);
      run(kernel);
    }
    pass_.run(SumDivergences{sums, segments, group.tokens, pass_.saved().comparisons},
              group.tokens.limit);
    for (int vocab_block = 0; vocab_block < plan_.vocab_blocks() && !is_forward; ++vocab_block) {
      if (!kept_rows(vocab_block)) continue;
      CompareLogits kernel = comparing(group, pass_.columns_of(vocab_block));
      kernel.out = kept_rows(vocab_block);
      run(kernel);
    }
  });
}

void Distillation::write_gradients(const Chunk& chunk, bool is_kept,
                                   const RowGradient* row_gradients, const Matrix& out) {
  is_kept ? teacher_.pack_tokens(chunk.tokens) : teacher_.open_tokens(chunk.tokens);
  for_each_group(chunk.tokens, [&](const Group& group) {
    CompareLogits kernel = comparing(group, chunk.columns);
    kernel.out = rows_of(out, group.first_row, stored_.tokens);
    kernel.row_gradients = row_gradients + group.first_row;
    run(kernel);
  });
}

// Each head's GEMM goes through the cross-entropy's row reducer, with tokens that have no target.
void Distillation::find_lses(const Group& group, TokenExtras* extras) {
  const Range vocabulary{0, plan_.problem().vocab_size};
  const auto add = [&](Operands& operands, Token* tokens, TokenExtras* own_extras, Range columns) {
    StoringGemm gemm = storing(operands, group, columns);
    gemm.tokens = tokens + group.tokens.first;
    gemm.sums = pass_.at<TileSum>(plan_.layout().tile_sums);
    gemm.extras = pass_.at<TileExtras>(plan_.layout().tile_extras);
    gemm.sums_moments = own_extras != nullptr;
    pass_.multiply(gemm);
    pass_.run(CombineTiles{gemm, operands.tile_columns(), 0,
                           own_extras ? own_extras + group.tokens.first : nullptr},
              group.tokens.limit, columns.size() / operands.tile_columns() * kVecWidth);
  };
  for (int block = 0; block < count_blocks(vocabulary, stored_.gemm_columns); ++block) {
    const Range columns = block_of(vocabulary, block, stored_.gemm_columns);
    add(teacher_, teacher_tokens(), nullptr, columns);
    add(student_, pass_.saved().tokens, extras, columns);
  }
  pass_.run(OpenComparisons{pass_.saved(), teacher_tokens(), group.tokens}, group.tokens.limit);
}

// Computes the logits again, unless they are still stored.
CompareLogits Distillation::comparing(const Group& group, Range columns) {
  if (!stores_whole_rows_) {
    pass_.multiply(storing(teacher_, group, columns));
    pass_.multiply(storing(student_, group, columns));
  }
  const Problem& problem = plan_.problem();
  return {problem.divergence,
          problem.rule,
          pass_.saved().comparisons,
          group.tokens,
          stored_logits(student_, columns),
          stored_logits(teacher_, columns)};
}

StoringGemm Distillation::storing(Operands& operands, const Group& group, Range columns) const {
  operands.open_columns(columns);
  LogitGemm gemm = operands.logit_gemm(group.tokens, {});
  gemm.hidden = rows_of(gemm.hidden, group.first_row, stored_.tokens);
  return {{gemm, nullptr, columns.begin, operands.row_tiles(), nullptr, nullptr},
          stored_logits(operands, columns)};
}

Matrix Distillation::stored_logits(const Operands& operands, Range columns) const {
  Matrix matrix =
      Matrix::in_rows(operands.stored_logits(), {DType::kFloat32}, stored_.tokens, stored_.columns);
  matrix.data = matrix.at(0, stores_whole_rows_ ? columns.begin : 0);
  matrix.columns = columns.size();
  return matrix;
}

void Distillation::run(const CompareLogits& kernel) const {
  pass_.run(kernel, int64_t{round_up(kernel.tokens.limit, kGemmTileSize)} * kernel.segments(),
            kVecWidth * CompareLogits::kSegmentColumns);
}

}  // namespace softfuse::vocab
