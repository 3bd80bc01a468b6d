// Raises on bad offsets, lengths, page ids, slots and targets, where the host may read them.
#pragma once

#include "ops/attention/problem.h"
#include "ops/kv_cache/write_problem.h"
#include "ops/vocab/problem.h"

namespace softfuse {

void check_indices(const AttentionProblem& problem, Device device, const Context& context,
                   bool reads_every_page = true);
// For the batch of decodes that `key_indices` has become.
void check_named_pages(const AttentionProblem& decodes, Device device, const Context& context);
void check_indices(const WriteProblem& problem, Device device, const Context& context);
void check_indices(const vocab::Problem& problem, Device device, const Context& context);

}  // namespace softfuse
