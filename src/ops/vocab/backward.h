// The backward pass, on any back end. The forward pass takes its early blocks through it too.
#pragma once

#include <utility>

#include "ops/vocab/distillation.h"

namespace softfuse::vocab {

class BackwardPass : PassOverChunks {
 public:
  BackwardPass(const PassOverChunks& pass, Operands& head, const Upstream& upstream,
               const Gradients& gradients);

  void write();
  // For an upstream gradient of 1, while the block's logits are kept.
  void add_early_block(int token_block);

 private:
  void write_by_vocab_block();
  void write_after_early_blocks();
  void open(const Extent& tokens);
  void clear_rows_without_terms() const;
  void add_token_block(int token_block);
  void add_chunk(int token_block, int vocab_block, const Sums& sums, bool serves_vocab);
  GradientGemm weight_gemm(int token_block, const Chunk& chunk, const Matrix& logits,
                           const NeededTiles& needed) const;
  void multiply_both(const GradientGemm& a, const GradientGemm& b) const;
  void write_logit_gradients(const Chunk& chunk, bool is_kept, const Matrix& logits,
                             const NeededTiles& needed);
  void scale_token_block(const Extent& tokens);
  void round_sums(const Sums& sums, const Extent& rows, const OrderedRows& out) const;
  void round_vocab_gradients(int vocab_block) const;

  bool converts_kept_logits(const Upstream& upstream) const;
  bool may_redo() const;
  Extent to_redo(const Extent& tokens) const;
  HeldRows held_rows(const Extent& tokens, const float* factor) const;
  Sums hidden_sums(int place) const;
  Sums weight_sums() const;
  Sums bias_sums() const;
  float* row_factors() const { return at<float>(layout_.row_factors); }

  Operands& head_;
  Distillation distillation_{*this, head_};
  GradientSource source_;
  const Gradients& gradients_;
  // Token blocks go by their first token.
  std::pair<int, bool> written_gradients_{kNone, false};
  int scaled_first_ = kNone;
};

}  // namespace softfuse::vocab
