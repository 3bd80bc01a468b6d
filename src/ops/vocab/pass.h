// What the two passes share: the chunks of a plan, and the way to the back end.
#pragma once

#include "ops/vocab/back_end.h"

namespace softfuse::vocab {

class PassOverChunks {
 public:
  PassOverChunks(const Plan& plan, const Memory& memory, const BackEnd& back_end)
      : plan_(plan), back_end_(back_end), memory_(memory) {}

  const Plan& plan() const { return plan_; }
  const Saved& saved() const { return saved_; }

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
    run(kernel, int64_t{kernel.vecs()} * kernel.sums.splits,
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

  OrderedRows by_column(const Rows& rows, Range columns) const {
    return {rows, columns.begin, {reinterpret_cast<std::byte*>(saved_.order), {sizeof(int)}}};
  }

  NeededTiles needed_tiles_of(int token_block, int vocab_block) const {
    return saved_.needed.from(tokens_of(token_block).first, columns_of(vocab_block).begin);
  }

  Matrix logits_in(const Plan::Buffer& buffer, int vocab_block) const {
    std::byte* const base = buffer.is_borrowed ? memory_.borrowed : memory_.workspace;
    return Matrix::in_panels(base + buffer.offset, plan_.abilities().head.format,
                             plan_.chunking().chunk_tokens, columns_of(vocab_block).size());
  }

 protected:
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
};

}  // namespace softfuse::vocab
