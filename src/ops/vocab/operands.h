// One head's operands of the logit GEMM, which are packed only when they change.
#pragma once

#include "ops/vocab/pass.h"

namespace softfuse::vocab {

class Operands {
 public:
  enum class Of : bool { kStudent, kTeacher };

  explicit Operands(const PassOverChunks& pass, Of of = Of::kStudent)
      : pass_(pass), is_teacher_(of == Of::kTeacher) {}

  // Packing drops the ignored positions, which a GEMM's loads could not.
  void pack_tokens(const Extent& tokens, const float* row_factors = nullptr) {
    open_first_ = kNone;
    pass_.run(PackRows{pass_.by_token(head_.hidden, tokens), tokens, row_factors, hidden()},
              hidden().rows, head_.hidden_size);
  }

  // These two do nothing if it is open already.
  void open_tokens(const Extent& tokens) {
    if (tokens.first != open_first_) pack_tokens(tokens);
    open_first_ = tokens.first;
  }

  void open_columns(Range columns) {
    if (columns.begin == open_columns_.begin && columns.end == open_columns_.end) return;
    open_columns_ = columns;
    const int count = columns.size();
    if (form_.reads_weight_in_place) {
      weight_ = Matrix::in_place(head_.weight[columns.begin], head_.weight.stride_bytes[0], count);
    } else {
      weight_ = packed(layout_.weight, count);
      pass_.run(PackRows{pass_.by_column(head_.weight, columns), {count}, nullptr, weight_}, count,
                head_.hidden_size);
    }
    if (column_data_.bias || column_data_.class_weight || column_data_.vocab_id) {
      pass_.run(PackColumnData{plan_.problem(), pass_.saved(), head_.bias, columns, column_data_},
                count + kGemmTileSize);
    }
  }

  // Of the packed tokens and the open columns.
  Matrix hidden() const { return packed(layout_.hidden, plan_.chunking().chunk_tokens); }
  const Matrix& weight() const { return weight_; }

  LogitGemm logit_gemm(const Extent& tokens, const Matrix& out) const {
    const GemmShape shape{tokens, weight_.rows, {head_.hidden_size}};
    return {hidden(), weight_, shape, head_.rule, column_data_, out};
  }

  int tile_columns() const { return form_.tile_columns; }
  int row_tiles() const { return ceil_div(weight_.rows, tile_columns()); }
  std::byte* stored_logits() const { return pass_.at<std::byte>(layout_.stored_logits); }

 private:
  Matrix packed(size_t offset, int rows) const {
    return Matrix::in_rows(pass_.at<std::byte>(offset), form_.format, rows, head_.hidden_size);
  }

  ColumnData wanted_column_data() const {
    ColumnData data;
    if (head_.rule.has_bias) data.bias = pass_.at<float>(layout_.bias);
    if (plan_.has_class_weights(plan_.pass()))
      data.class_weight = pass_.at<float>(plan_.layout().class_weight);
    data.weights_differ = static_cast<bool>(plan_.problem().class_weight);
    if (plan_.problem().wants_argmax && plan_.pass() == Pass::kForward) {
      data.vocab_id = pass_.at<int>(plan_.layout().vocab_id);
    }
    return data;
  }

  const PassOverChunks& pass_;
  bool is_teacher_;
  const Plan& plan_ = pass_.plan();
  const Head& head_ = is_teacher_ ? plan_.problem().teacher : plan_.problem();
  const HeadForm& form_ = is_teacher_ ? plan_.abilities().teacher : plan_.abilities().head;
  const HeadLayout& layout_ = is_teacher_ ? plan_.layout().teacher : plan_.layout().head;
  ColumnData column_data_ = wanted_column_data();
  int open_first_ = kNone;  // The first of the open tokens
  Range open_columns_;
  Matrix weight_;
};

}  // namespace softfuse::vocab
