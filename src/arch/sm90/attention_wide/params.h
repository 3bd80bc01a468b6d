// What the host hands to the kernel for large head dims and float32.
#pragma once

#include "arch/sm90/attention/params.h"
#include "arch/sm90/attention_wide/cluster_shape.h"
#include "arch/sm90/attention_wide/variants.h"

namespace softfuse::sm90::wide {

struct Params : ForwardParams, ClusterMemory {
  int stagger_ns;  // Between the starts of each two clusters and the next two
};

// Each is compiled in a file of its own.
template <int kVariant, Scores kScores>
void launch_forward(const Params& params, void* stream);

}  // namespace softfuse::sm90::wide
