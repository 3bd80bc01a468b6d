// The steps that a teacher adds to the two passes. docs/design/post-training.md explains them.
#pragma once

#include "ops/vocab/operands.h"

namespace softfuse::vocab {

class Distillation {
 public:
  Distillation(const PassOverChunks& pass, Operands& student) : pass_(pass), student_(student) {}

  // The forward pass: opens every token, and then compares one token block at a time. The kept
  // chunks get the logits' gradients for an upstream gradient of 1.
  void open_tokens(TokenExtras* extras) const;
  void compare(int token_block, TokenExtras* extras);

  // The backward pass, for a chunk whose student's operands are open.
  void write_gradients(const Chunk& chunk, bool is_kept, const RowGradient* row_gradients,
                       const Matrix& out);

 private:
  // Some tokens of the open block, whose logits are stored together.
  struct Group {
    Extent tokens;
    int first_row;
  };

  void for_each_group(const Extent& tokens, auto visit) const;
  void find_lses(const Group& group, TokenExtras* extras);
  CompareLogits comparing(const Group& group, Range columns);
  StoringGemm storing(Operands& operands, const Group& group, Range columns) const;
  Matrix stored_logits(const Operands& operands, Range columns) const;
  void run(const CompareLogits& kernel) const;
  Token* teacher_tokens() const { return pass_.at<Token>(plan_.layout().teacher_tokens); }

  const PassOverChunks& pass_;
  Operands& student_;
  Operands teacher_{pass_, Operands::Of::kTeacher};
  const Plan& plan_ = pass_.plan();
  Plan::Stored stored_ = plan_.stored(plan_.pass());
  bool stores_whole_rows_ =
      plan_.pass() == Pass::kForward && stored_.columns >= plan_.problem().vocab_size;
};

}  // namespace softfuse::vocab
