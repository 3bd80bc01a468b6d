// The checks of attention's inputs. The paged form shares all but the last two.
#pragma once

#include <optional>

#include "base/argument.h"
#include "base/outputs.h"
#include "ops/attention/problem.h"
#include "softfuse/attention.h"

namespace softfuse {

// The heads, their sizes and the three views. The tensors' ranks and types have been checked, and
// `outer` is the size that the first axis of k must have.
AttentionProblem check_operands(const Argument& q, const Argument& k, const char* k_axes,
                                const Argument& v, const char* v_axes, int64_t outer);

int check_max_length(const char* name, std::optional<int64_t> length);
Offsets check_offset_tensor(const Argument& offsets, const Argument& tokens, int max_length);
// The modifier, mask and sinks of a problem that has its batch. `options` is either form's inputs.
void check_score_options(const auto& options, const Argument& q, AttentionProblem& problem);

// All the inputs of the dense or the packed form.
AttentionProblem check_attention(const AttentionInputs& inputs);
// What their results must not overlap.
NamedTensors tensors_of(const AttentionInputs& inputs);

}  // namespace softfuse
