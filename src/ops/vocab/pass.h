// What the two passes share: the cells of a plan, and their operands.
#pragma once

#include <cstddef>

#include "ops/vocab/back_end.h"
#include "ops/vocab/plan.h"

namespace softfuse::loss {

class PassOverCells {
 public:
  PassOverCells(const Plan& plan, const Memory& memory, const BackEnd& back_end);

 protected:
  template <class T>
  T* at(size_t offset) const {
    return reinterpret_cast<T*>(memory_.workspace + offset);
  }

  void run(const Step& step, int items, int item_values = kPanelColumns) const {
    back_end_.run(step, items, item_values);
  }
  void run_for_segments(const Step& step) const;
  void sum_columns(const SumColumns& step) const;
  void multiply(const Product& product, bool is_beside_previous = false) const {
    back_end_.multiply(product, control_, is_beside_previous);
  }

  Extent tokens_of(int block) const;
  Range columns_of(int chunk) const;
  OrderedRows by_token(const Rows& rows, const Extent& tokens) const;
  OrderedRows by_column(const Rows& rows, int chunk) const;
  NeededSquares squares_of(int block, int chunk) const;
  Matrix logits_in(const Plan::Slot& slot, int chunk) const;

  // Packing drops the ignored positions, which a product's loads could not.
  void pack_block(const Extent& tokens, const float* row_factors = nullptr);
  // These two do nothing if it is open already.
  void open_block(const Extent& tokens);
  void open_chunk(int chunk, bool wants_words);

  // Of the packed block and the open chunk.
  Matrix hidden() const;
  const Matrix& weight() const { return weight_; }
  LogitProduct logit_product(const Extent& tokens, const Matrix& out) const;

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

  int open_first_ = kNone;  // The open block's first token
  int open_chunk_ = kNone;
  Matrix weight_;
  ColumnData column_data_;
};

}  // namespace softfuse::loss
