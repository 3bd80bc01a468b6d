// A checked call of an operator on the vocabulary.
#pragma once

#include "base/rows.h"
#include "ops/vocab/divergence_rule.h"
#include "ops/vocab/logit.h"
#include "softfuse/loss.h"

namespace softfuse::vocab {

// A linear layer and its inputs, which together give logits.
struct Head {
  int hidden_size = 0;
  Rows hidden;
  Rows weight;
  View<1> bias;
  LogitRule rule;
};

enum class Objective : uint8_t { kCrossEntropy, kLogProbs, kDivergence };

// A position is a hidden state and what goes with it, after the shift. A token is a position that
// is not ignored, and a vocabulary id names a row of the weight. With a teacher, the problem's own
// head is the student's.
struct Problem : Head {
  SOFTFUSE_INLINE bool has_ids() const { return objective == Objective::kLogProbs; }
  SOFTFUSE_INLINE bool has_teacher() const { return objective == Objective::kDivergence; }
  SOFTFUSE_INLINE bool wants_gradient() const { return wanted.hidden || wants_vocab_gradient(); }
  SOFTFUSE_INLINE bool wants_vocab_gradient() const { return wanted.weight || wanted.bias; }
  SOFTFUSE_INLINE bool is_filtered() const { return filter_eps > 0 && wants_gradient(); }

  SOFTFUSE_INLINE float weight_of_class(int vocab_id) const {
    return class_weight ? class_weight.load_float(vocab_id) : 1;
  }

  Objective objective = Objective::kCrossEntropy;
  int positions = 0;
  int vocab_size = 0;
  Rows targets;  // With a teacher, the booleans that keep positions, if there are any
  Rows ids;
  int id_count = 0;
  View<1> class_weight;
  Head teacher;
  DivergenceRule divergence;

  int64_t ignore_index = 0;
  Reduction reduction = Reduction::kMean;
  double smoothing = 0;
  double z_loss = 0;
  bool has_divisor = false;
  double divisor = 0;
  View<1> divisor_tensor;
  float filter_eps = 0;
  bool wants_entropy = false;
  bool wants_argmax = false;  // This and the next come only with the entropy.
  bool wants_mean_logit = false;
  WantedGradients wanted;
  bool may_keep_logits = false;
  bool may_start_gradients = false;
  size_t scratch_limit = 0;
};

struct Gradients {
  Rows hidden;
  Rows shifted_off;  // The rows of that gradient that have no position
  int shifted_off_count = 0;
  Rows weight;
  Rows bias;
};

// Those that are not wanted are null.
struct Results {
  Rows loss;
  Rows log_prob;   // The target's
  Rows log_probs;  // Those of the ids

  Rows lse;
  Rows entropy;
  Rows argmax;
  Rows largest_logit;
  Rows mean_logit;
  Rows lse_residual;
  Gradients gradients;  // Those that the forward pass may write to
};

// The gradient of a reduced loss has the same row at every position.
struct Upstream {
  SOFTFUSE_INLINE float of_loss(int position) const {
    if (is_one) return 1;
    return loss ? loss[position].load_float() : 0;
  }

  bool is_one = false;  // In the forward pass, which does not know it yet
  Rows loss;
  Rows log_prob;
  Rows lse;
  Rows entropy;
  // With several ids: their gradients, and their log-probabilities. One id is a target.
  Rows log_probs;
  Rows log_prob_results;
};

// The caller's scratch.
struct Memory {
  std::byte* workspace = nullptr;
  std::byte* saved = nullptr;
  std::byte* borrowed = nullptr;  // The weight's gradient
};

}  // namespace softfuse::vocab
