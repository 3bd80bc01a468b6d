// What the two passes share: the chunks of a plan, and their operands.
#pragma once

#include <cstddef>

#include "ops/vocab/back_end.h"
#include "ops/vocab/plan.h"

namespace softfuse::vocab {

class PassOverChunks {
 public:
  PassOverChunks(const Plan& plan, const Memory& memory, const BackEnd& back_end);

 protected:
  template <class T>
  T* at(size_t offset) const {
    return reinterpret_cast<T*>(memory_.workspace + offset);
  }

  void run(const AuxKernel& kernel, int items, int item_values = kPanelColumns) const {
    back_end_.run(kernel, items, item_values);
  }
  void run_for_segments(const AuxKernel& kernel) const;
  void sum_columns(const SumColumns& kernel) const;
  void multiply(const Gemm& gemm, bool is_beside_previous = false) const {
    back_end_.multiply(gemm, control_, is_beside_previous);
  }

  Extent tokens_of(int token_block) const;
  Range columns_of(int vocab_block) const;
  OrderedRows by_token(const Rows& rows, const Extent& tokens) const;
  OrderedRows by_column(const Rows& rows, int vocab_block) const;
  NeededTiles needed_tiles_of(int token_block, int vocab_block) const;
  Matrix logits_in(const Plan::Buffer& buffer, int vocab_block) const;

  // Packing drops the ignored positions, which a GEMM's loads could not.
  void pack_token_block(const Extent& tokens, const float* row_factors = nullptr);
  // These two do nothing if it is open already.
  void open_token_block(const Extent& tokens);
  void open_vocab_block(int vocab_block, bool wants_ids);

  // Of the packed token block and the open vocabulary block.
  Matrix hidden() const;
  const Matrix& weight() const { return weight_; }
  LogitGemm logit_gemm(const Extent& tokens, const Matrix& out) const;

  const Plan& plan_;
  const Problem& problem_;
  const Layout& layout_;
  const BackEnd& back_end_;
  Memory memory_;
  Saved saved_;
  Control* control_;
  Segments segments_;

 private:
  Matrix packed(std::byte* data, int rows, int columns) const;

  int open_first_ = kNone;  // The open token block's first token
  int open_vocab_block_ = kNone;
  Matrix weight_;
  ColumnData column_data_;
};

}  // namespace softfuse::vocab
