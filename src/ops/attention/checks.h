// The checks of attention's inputs. The paged form shares all but the last.
#pragma once

#include <optional>

#include "base/argument.h"
#include "ops/attention/problem.h"
#include "softfuse/attention.h"

namespace softfuse {

struct ScoreOptions {
  template <class Inputs>
  explicit ScoreOptions(const Inputs& inputs)
      : causal(inputs.causal),
        scale(inputs.scale),
        window(inputs.window),
        softcap(inputs.softcap),
        alibi_slopes(inputs.alibi_slopes),
        sinks(inputs.sinks) {}

  bool causal;
  std::optional<double> scale;
  Window window;
  std::optional<double> softcap;
  const std::optional<Tensor>& alibi_slopes;
  const std::optional<Tensor>& sinks;
};

// The heads, their sizes and the three views. The tensors' ranks and types have been checked, and
// `outer` is the size that the first axis of k must have.
AttentionProblem check_operands(const Argument& q, const Argument& k, const char* k_axes,
                                const Argument& v, const char* v_axes, int64_t outer);

int check_max_length(const char* name, std::optional<int64_t> length);
Offsets check_offset_tensor(const Argument& offsets, const Argument& tokens, int max_length);
ScoreRule check_score_options(const ScoreOptions& options, const Argument& q, int sequences);

// All the inputs of the dense or the packed form.
AttentionProblem check_attention(const AttentionInputs& inputs);

}  // namespace softfuse
