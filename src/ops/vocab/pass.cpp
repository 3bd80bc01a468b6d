#include "ops/vocab/pass.h"

#include <algorithm>

namespace softfuse::loss {
namespace {

int count_segments(const Problem& problem) {
  constexpr int kLeastShare = 64;
  const int most = std::max(problem.positions, problem.smoothing > 0 ? problem.words : 1);
  return std::min(ceil_div(most, kLeastShare), kMostSegments);
}

}  // namespace

PassOverCells::PassOverCells(const Plan& plan, const Memory& memory, const BackEnd& back_end)
    : plan_(plan),
      problem_(plan.problem()),
      layout_(plan.layout()),
      back_end_(back_end),
      memory_(memory),
      saved_(problem_, memory.saved),
      control_(at<Control>(layout_.control)),
      segments_{at<SegmentSum>(layout_.segments), count_segments(problem_)} {}

void PassOverCells::run_for_segments(const Step& step) const {
  run(step, segments_.count, problem_.positions / segments_.count * kOctet);
}

void PassOverCells::sum_columns(const SumColumns& step) const {
  run(step, step.octets() * step.sums.splits, step.rows.limit / step.sums.splits * kOctet);
}

Extent PassOverCells::tokens_of(int block) const {
  const int first = block * plan_.cut().block_tokens;
  return {std::min(plan_.cut().block_tokens, problem_.positions - first), &saved_.totals->tokens,
          first};
}

Range PassOverCells::columns_of(int chunk) const {
  const int first = chunk * plan_.cut().chunk_columns;
  return {first, std::min(first + plan_.cut().chunk_columns, problem_.words)};
}

OrderedRows PassOverCells::by_token(const Rows& rows, const Extent& tokens) const {
  auto* const positions = reinterpret_cast<std::byte*>(&saved_.tokens->position);
  return {rows, tokens.first, {positions, {sizeof(Token)}}};
}

OrderedRows PassOverCells::by_column(const Rows& rows, int chunk) const {
  return {
      rows, columns_of(chunk).begin, {reinterpret_cast<std::byte*>(saved_.order), {sizeof(int)}}};
}

NeededSquares PassOverCells::squares_of(int block, int chunk) const {
  return saved_.needed.from(tokens_of(block).first, columns_of(chunk).begin);
}

Matrix PassOverCells::packed(std::byte* data, int rows, int columns) const {
  return Matrix::in_rows(data, plan_.abilities().format, rows, columns);
}

Matrix PassOverCells::logits_in(const Plan::Slot& slot, int chunk) const {
  std::byte* const base = slot.is_borrowed ? memory_.borrowed : memory_.workspace;
  return Matrix::in_panels(base + slot.offset, plan_.abilities().format, plan_.cut().block_tokens,
                           columns_of(chunk).size());
}

Matrix PassOverCells::hidden() const {
  return packed(at<std::byte>(layout_.hidden), plan_.cut().block_tokens, problem_.width);
}

void PassOverCells::pack_block(const Extent& tokens, const float* row_factors) {
  open_first_ = kNone;
  run(PackRows{by_token(problem_.hidden, tokens), tokens, row_factors, hidden()}, hidden().rows,
      problem_.width);
}

void PassOverCells::open_block(const Extent& tokens) {
  if (tokens.first != open_first_) pack_block(tokens);
  open_first_ = tokens.first;
}

void PassOverCells::open_chunk(int chunk, bool wants_words) {
  if (chunk == open_chunk_) return;
  open_chunk_ = chunk;
  const Range columns = columns_of(chunk);
  const int count = columns.size();
  if (plan_.abilities().reads_weight_in_place) {
    weight_ =
        Matrix::in_place(problem_.weight[columns.begin], problem_.weight.stride_bytes[0], count);
  } else {
    weight_ = packed(at<std::byte>(layout_.weight), count, problem_.width);
    run(PackRows{by_column(problem_.weight, chunk), {count}, nullptr, weight_}, count,
        problem_.width);
  }

  ColumnData& data = column_data_;
  if (problem_.rule.has_bias) data.bias = at<float>(layout_.bias);
  if (problem_.smoothing > 0) data.class_weight = at<float>(layout_.class_weight);
  if (wants_words) data.word = at<int>(layout_.word);
  if (data.bias || data.class_weight || data.word) {
    run(PackColumnData{problem_, saved_, columns, data}, count + kSquare);
  }
}

LogitProduct PassOverCells::logit_product(const Extent& tokens, const Matrix& out) const {
  const ProductShape shape{tokens, weight_.rows, {problem_.width}};
  return {hidden(), weight_, shape, problem_.rule, column_data_, out};
}

}  // namespace softfuse::loss
