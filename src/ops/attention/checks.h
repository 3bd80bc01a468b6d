// The checks of attention's inputs and results. The paged form and the merge share some.
#pragma once

#include <optional>

#include "base/outputs.h"
#include "ops/attention/problem.h"
#include "ops/attention/results.h"
#include "softfuse/attention.h"

namespace softfuse {

// The heads, their sizes and the three views. The tensors' ranks and types have been checked, and
// `outer` is the size that the first axis of k must have. k lacks q's last `rope_dim` columns.
AttentionProblem check_operands(const Argument& q, const Argument& k, const char* k_axes,
                                const Argument& v, const char* v_axes, int64_t outer,
                                int rope_dim = 0);

int check_max_length(const char* name, std::optional<int64_t> length);
Offsets check_offset_tensor(const Argument& offsets, const Argument& tokens, int max_length);
// The options that both forms' inputs have, for a problem that has its batch.
void check_score_options(const auto& options, const Argument& q, AttentionProblem& problem);

// All the inputs of the dense or the packed form.
AttentionProblem check_attention(const AttentionInputs& inputs);
// What their results must not overlap.
NamedTensors tensors_of(const AttentionInputs& inputs);

// Checks that `lse` goes with `out`, in the dense or the packed layout.
View<3> check_lse(const Argument& lse, const Argument& out);

// Checks that `out` has the device and shape of `like`, but for its head dim; not its type.
const Argument& check_out(const Argument& out, const Argument& like, int64_t dim);

// The same, and that all can be written, apart from the inputs.
AttentionResults check_results(const AttentionOutputs& outputs, const Argument& like, int64_t dim,
                               NamedTensors inputs, bool has_lse_residual = false);

}  // namespace softfuse
