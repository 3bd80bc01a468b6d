// A checked call of the loss.
#pragma once

#include "base/rows.h"
#include "ops/vocab/logit.h"
#include "softfuse/loss.h"

namespace softfuse::vocab {

// A position is a pair of a hidden state and a target, after the shift. A token is a position that
// is not ignored, and a vocabulary id names a row of the weight.
struct Problem {
  SOFTFUSE_INLINE bool wants_gradient() const { return wanted.hidden || wants_vocab_gradient(); }
  SOFTFUSE_INLINE bool wants_vocab_gradient() const { return wanted.weight || wanted.bias; }
  SOFTFUSE_INLINE bool is_filtered() const { return filter_eps > 0 && wants_gradient(); }

  SOFTFUSE_INLINE float weight_of_class(int vocab_id) const {
    return class_weight ? class_weight.load_float(vocab_id) : 1;
  }

  int positions = 0;
  int vocab_size = 0;
  int hidden_size = 0;
  Rows hidden;
  Rows weight;
  Rows targets;
  View<1> bias;
  View<1> class_weight;

  LogitRule rule;
  int64_t ignore_index = 0;
  Reduction reduction = Reduction::kMean;
  double smoothing = 0;
  double z_loss = 0;
  bool has_divisor = false;
  double divisor = 0;
  View<1> divisor_tensor;
  float filter_eps = 0;
  bool wants_stats = false;
  WantedGradients wanted;
  bool may_keep_logits = false;
  size_t scratch_limit = 0;
};

struct Results {
  Rows loss;
  Rows log_prob;
  Rows lse;
  Rows entropy;
  Rows argmax;
  Rows largest_logit;
  Rows lse_residual;
};

// The gradient of a reduced loss has the same row at every position.
struct Upstream {
  Rows loss;
  Rows log_prob;
  Rows lse;
  Rows entropy;
};

struct Gradients {
  Rows hidden;
  Rows shifted_off;  // The rows of that gradient that have no position
  int shifted_off_count = 0;
  Rows weight;
  Rows bias;
};

// The caller's scratch.
struct Memory {
  std::byte* workspace = nullptr;
  std::byte* saved = nullptr;
  std::byte* borrowed = nullptr;  // The weight's gradient
};

}  // namespace softfuse::vocab
