// What one CPU thread does with one tile of the backward pass.
#pragma once

#include "arch/cpu/attention/kernel.h"
#include "ops/attention/backward/work.h"

namespace softfuse::backward {

inline constexpr int kCpuBlockRows = 64;

// Each side has two operands: q and dO, or k and v. A thread's scratch has dim + dim_v columns.
struct CpuTask {
  const CommonParams& params;
  Side side;
  Work work;
  int gradient_head;
  cpu::TileColumn* operands;
  cpu::TileColumn* sums;
  float* block;  // kCpuBlockRows for each column
};

// Each is compiled in a file of its own.
template <cpu::Isa kIsa>
void differentiate_tile(const CpuTask& task);

}  // namespace softfuse::backward
