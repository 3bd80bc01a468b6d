// What the two passes share: the chunks of a plan, and their operands.
#pragma once

#include "ops/vocab/back_end.h"

namespace softfuse::vocab {

class PassOverChunks {
 public:
  PassOverChunks(const Plan& plan, const Memory& memory, const BackEnd& back_end)
      : plan_(plan), back_end_(back_end), memory_(memory) {}

 protected:
  template <class T>
  T* at(size_t offset) const {
    return reinterpret_cast<T*>(memory_.workspace + offset);
  }

  void run(const AuxKernel& kernel, int64_t items, int item_values = kPanelColumns) const {
    back_end_.run(kernel, items, item_values);
  }

  void run_for_segments(const AuxKernel& kernel) const {
    run(kernel, segments_.count, problem_.positions / segments_.count * kVecWidth);
  }

  void sum_columns(const SumColumns& kernel) const {
    run(kernel, kernel.vecs() * kernel.sums.splits,
        kernel.rows.limit / kernel.sums.splits * kVecWidth);
  }

  void multiply(const Gemm& gemm, bool is_beside_previous = false) const {
    back_end_.multiply(gemm, control_, is_beside_previous);
  }

  Extent tokens_of(int token_block) const {
    const int first = token_block * plan_.chunking().chunk_tokens;
    return {min(plan_.chunking().chunk_tokens, problem_.positions - first), &saved_.totals->tokens,
            first};
  }

  Range columns_of(int vocab_block) const {
    const int first = vocab_block * plan_.chunking().chunk_columns;
    return {first, min(first + plan_.chunking().chunk_columns, problem_.vocab_size)};
  }

  OrderedRows by_token(const Rows& rows, const Extent& tokens) const {
    auto* const positions = reinterpret_cast<std::byte*>(&saved_.tokens->position);
    return {rows, tokens.first, {positions, {sizeof(Token)}}};
  }

  OrderedRows by_column(const Rows& rows, int vocab_block) const {
    return {rows,
            columns_of(vocab_block).begin,
            {reinterpret_cast<std::byte*>(saved_.order), {sizeof(int)}}};
  }

  NeededTiles needed_tiles_of(int token_block, int vocab_block) const {
    return saved_.needed.from(tokens_of(token_block).first, columns_of(vocab_block).begin);
  }

  Matrix logits_in(const Plan::Buffer& buffer, int vocab_block) const {
    std::byte* const base = buffer.is_borrowed ? memory_.borrowed : memory_.workspace;
    return Matrix::in_panels(base + buffer.offset, plan_.abilities().format,
                             plan_.chunking().chunk_tokens, columns_of(vocab_block).size());
  }

  // Packing drops the ignored positions, which a GEMM's loads could not.
  void pack_token_block(const Extent& tokens, const float* row_factors = nullptr) {
    open_first_ = kNone;
    run(PackRows{by_token(problem_.hidden, tokens), tokens, row_factors, hidden()}, hidden().rows,
        problem_.hidden_size);
  }

  // These two do nothing if it is open already.
  void open_token_block(const Extent& tokens) {
    if (tokens.first != open_first_) pack_token_block(tokens);
    open_first_ = tokens.first;
  }

  void open_vocab_block(int vocab_block, bool wants_ids) {
    if (vocab_block == open_vocab_block_) return;
    open_vocab_block_ = vocab_block;
    const Range columns = columns_of(vocab_block);
    const int count = columns.size();
    if (plan_.abilities().reads_weight_in_place) {
      weight_ =
          Matrix::in_place(problem_.weight[columns.begin], problem_.weight.stride_bytes[0], count);
    } else {
      weight_ = packed(at<std::byte>(layout_.weight), count, problem_.hidden_size);
      run(PackRows{by_column(problem_.weight, vocab_block), {count}, nullptr, weight_}, count,
          problem_.hidden_size);
    }

    ColumnData& data = column_data_;
    if (problem_.rule.has_bias) data.bias = at<float>(layout_.bias);
    if (problem_.smoothing > 0) data.class_weight = at<float>(layout_.class_weight);
    if (wants_ids) data.vocab_id = at<int>(layout_.vocab_id);
    if (data.bias || data.class_weight || data.vocab_id) {
      run(PackColumnData{problem_, saved_, columns, data}, count + kGemmTileSize);
    }
  }

  // Of the packed token block and the open vocabulary block.
  Matrix hidden() const {
    return packed(at<std::byte>(layout_.hidden), plan_.chunking().chunk_tokens,
                  problem_.hidden_size);
  }

  const Matrix& weight() const { return weight_; }

  LogitGemm logit_gemm(const Extent& tokens, const Matrix& out) const {
    const GemmShape shape{tokens, weight_.rows, {problem_.hidden_size}};
    return {hidden(), weight_, shape, problem_.rule, column_data_, out};
  }

  const Plan& plan_;
  const Problem& problem_ = plan_.problem();
  const Layout& layout_ = plan_.layout();
  const BackEnd& back_end_;
  Memory memory_;
  Saved saved_{problem_, memory_.saved};
  Control* control_ = at<Control>(layout_.control);
  Segments segments_{at<SegmentSum>(layout_.segments), count_segments()};

 private:
  int count_segments() const {
    constexpr int kMinShare = 64;
    const int most = max(problem_.positions, problem_.smoothing > 0 ? problem_.vocab_size : 1);
    return min(ceil_div(most, kMinShare), kMaxSegments);
  }

  Matrix packed(std::byte* data, int rows, int columns) const {
    return Matrix::in_rows(data, plan_.abilities().format, rows, columns);
  }

  int open_first_ = kNone;  // The open token block's first token
  int open_vocab_block_ = kNone;
  Matrix weight_;
  ColumnData column_data_;
};

}  // namespace softfuse::vocab
