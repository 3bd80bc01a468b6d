// How a call is cut into chunks to fit its scratch, and where everything lies there. A chunk is the
// logits of one token block and one vocabulary block. docs/design/loss.md explains the choices.
#pragma once

#include <string>

#include "base/workspace.h"
#include "ops/vocab/control.h"
#include "ops/vocab/gemms.h"

namespace softfuse::vocab {

// How a back end multiplies one head.
struct HeadForm {
  NumberFormat format;   // Of the operands that we pack, and of the logits
  int tile_columns = 0;  // Of the forward GEMM
  bool reads_weight_in_place = false;
};

// What a plan needs to know of a back end.
struct Abilities {
  HeadForm head;
  HeadForm teacher;
  int workers = 0;              // How many tiles it works on at once
  bool rounds_in_gemm = false;  // A GEMM can write a gradient, and not only sums
  size_t sort_bytes = 0;
};

struct Chunking {
  int chunk_tokens = kGemmTileSize;
  int chunk_columns = kGemmTileSize;
  int summed_blocks = 0;     // Those whose hidden gradient can be summed at once
  int logit_buffers = 0;     // Chunks of logits that the workspace holds
  int borrowed_buffers = 0;  // And that the weight's gradient does
  int whole_rows = 0;  // The tokens whose logits a forward pass with a teacher can store whole
  // The forward pass differentiates every token block but the last, for an upstream gradient of 1.
  // The workspace then holds the logits of one token block.
  bool has_early_blocks = false;
};

// Where the results must not depend on the batch, tiles are combined in groups of this many
// columns, and no vocabulary block cuts a group. Every back end's tiles divide it.
inline constexpr int kInvariantColumns = 12 * kGemmTileSize;

struct HeadLayout {
  size_t hidden, weight, bias, stored_logits;
};

// Offsets in the workspace. Those of regions that a call does not need mean nothing.
struct Layout {
  WorkspaceLayout workspace;
  size_t control, logits, segments, class_weight;
  HeadLayout head, teacher;
  // Forward only.
  size_t vocab_id, tile_sums, tile_extras, token_extras, hidden_totals;
  size_t keys, spare_keys, items_to_sort, position_order, sort;
  size_t targets, teacher_tokens, divergence_sums;
  // Backward only.
  size_t row_gradients, row_factors, hidden_sums, weight_sums, bias_sums;
  size_t id_gradients, id_lists;
  // With early blocks, whose two passes have one layout with all of these.
  size_t low_bytes, held_scales;
};

enum class Pass : uint8_t { kForward, kBackward };

// One pass over a problem, which must outlive it.
class Plan {
 public:
  // Throws if the scratch limit is too small for either pass.
  static Plan choose(const Problem& problem, const Abilities& abilities, Pass pass);
  // Passes that share logits share their chunking too.
  Plan for_backward() const;

  Plan(const Problem& problem, const Abilities& abilities, Pass pass, const Chunking& chunking);

  const Problem& problem() const { return *problem_; }
  Pass pass() const { return pass_; }
  const Abilities& abilities() const { return abilities_; }
  const Chunking& chunking() const { return chunking_; }
  const Layout& layout() const { return layout_; }
  size_t workspace_bytes() const { return workspace_.bytes(); }
  std::byte* workspace_in(const Context& context) const { return workspace_.base_in(context); }
  std::string describe() const;
  std::string describe_stored() const;  // Of a forward pass

  int token_blocks() const { return ceil_div(problem_->positions, chunking_.chunk_tokens); }
  int vocab_blocks() const { return ceil_div(problem_->vocab_size, chunking_.chunk_columns); }

  int early_blocks() const { return chunking_.has_early_blocks ? token_blocks() - 1 : 0; }
  bool borrows_weight_gradient() const {
    return chunking_.borrowed_buffers > 0 ||
           (chunking_.has_early_blocks && problem_->wanted.weight);
  }

  // With few tokens the hidden gradient has few tiles, each as deep as the vocabulary block.
  int most_hidden_splits() const {
    const int tiles =
        chunking_.chunk_tokens / kGemmTileSize * ceil_div(problem_->hidden_size, kGemmTileSize);
    const int needed = max(2 * abilities_.workers / max(tiles, 1), 1);
    if (token_blocks() > 1) return needed;
    // Twice as many end more evenly, and are taken where their sums are small beside the logits.
    const int cheap = problem_->vocab_size / 6 / max(problem_->hidden_size, 1);
    return max(needed, min(4 * abilities_.workers / max(tiles, 1), cheap));
  }
  int hidden_splits() const {
    constexpr int kMinDepth = 8 * kGemmTileSize;
    return clamp(chunking_.chunk_columns / kMinDepth, 1, most_hidden_splits());
  }

  int pitch() const { return round_up(problem_->hidden_size, kVecWidth); }
  bool has_extras() const { return problem_->wants_entropy || problem_->smoothing > 0; }
  bool has_class_weights(Pass pass) const {
    return problem_->smoothing > 0 || (problem_->wants_mean_logit && pass == Pass::kForward);
  }
  int group_columns() const { return problem_->has_ids() ? kInvariantColumns : 0; }

  // With a teacher, both heads' logits are stored in float32 for some tokens at a time: for the
  // whole vocabulary, or else for one block of it.
  struct Stored {
    int tokens;
    int columns;
    int gemm_columns;  // How many of those one GEMM takes
  };
  Stored stored(Pass pass) const;

  bool sums_weight_gradient() const {
    return problem_->wanted.weight && !chunking_.has_early_blocks &&
           (token_blocks() > 1 || !abilities_.rounds_in_gemm);
  }

  bool has_low_bytes() const {
    return chunking_.has_early_blocks && problem_->wanted.weight &&
           size_of(problem_->weight.first.dtype) == 2;
  }

  bool keeps_logits() const { return keeps_logits_; }

  int64_t kept_chunks() const {
    if (chunking_.has_early_blocks) return int64_t{token_blocks()} * vocab_blocks();
    const int64_t buffers = int64_t{chunking_.borrowed_buffers} + chunking_.logit_buffers;
    return keeps_logits_ ? min(buffers, int64_t{token_blocks()} * vocab_blocks()) : 0;
  }

  struct Buffer {
    bool is_kept;
    bool is_borrowed;
    size_t offset;  // In the weight's gradient, or else in the workspace
  };
  // The kept chunks are the first that the backward pass takes, and the others reuse a buffer.
  Buffer buffer_of(int token_block, int vocab_block) const;
  Buffer spare_buffer() const { return {false, false, layout_.logits}; }

 private:
  friend class Search;

  Layout lay_out(Pass pass) const;

  size_t chunk_bytes() const {
    return size_t{1} * chunking_.chunk_tokens * chunking_.chunk_columns *
           abilities_.head.format.bytes();
  }

  size_t logit_bytes() const {
    if (!chunking_.has_early_blocks) return chunking_.logit_buffers * chunk_bytes();
    return chunk_bytes() / chunking_.chunk_columns * round_up(problem_->vocab_size, kGemmTileSize);
  }

  size_t vocab_block_gradient_bytes() const {
    return size_t{1} * chunking_.chunk_columns * problem_->hidden_size *
           size_of(problem_->weight.first.dtype);
  }

  size_t borrowed_stride() const;

  const Problem* problem_;
  Abilities abilities_;
  Pass pass_;
  Chunking chunking_;
  bool keeps_logits_;
  Layout layout_;
  WorkspaceLayout workspace_;  // With kept logits, the larger of the two passes'
};

}  // namespace softfuse::vocab
