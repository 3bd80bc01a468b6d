// The registry's entry for the CPU. Each kernel is defined beside its plan.
#pragma once

#include "arch/cpu/isa.h"
#include "ops/architecture.h"

namespace softfuse::cpu {

extern const AttentionKernel kAttention;
extern const AttentionBackwardKernel kAttentionBackward;
extern const VocabKernel kVocab;
void run_rows(RowWork work, Device device, const Context& context);

inline constexpr Architecture kArchitecture{
    Backend::kCpu, Device::Kind::kCpu,    0,         0,       "",
    {&kAttention}, {&kAttentionBackward}, {&kVocab}, run_rows};

}  // namespace softfuse::cpu
