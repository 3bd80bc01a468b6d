// The table of forward kernels. The plan and the kernels both read it.
#pragma once

#include <array>

#include "math/score.h"

namespace softfuse::sm90 {

struct ForwardShape {
  constexpr int rows() const { return 64 * consumers; }

  // The widest heads it serves; narrower ones are padded with zeros as they are loaded.
  int dim;
  int dim_v;

  int consumers;  // Warpgroups, with 64 query rows each
  int block_keys;
  int key_stages;
  int value_stages;
  int query_stages;
  int staged_columns;  // How much of an output row is on its way to memory at a time
  // Saves a third of the score product's reads of shared memory, and frees the query slot at once.
  bool queries_in_registers;
};

// The first that fits is the fastest.
inline constexpr std::array kForwardShapes = {
    ForwardShape{.dim = 64,
                 .dim_v = 64,
                 .consumers = 3,
                 .block_keys = 128,
                 .key_stages = 4,
                 .value_stages = 4,
                 .query_stages = 2,
                 .staged_columns = 64,
                 .queries_in_registers = false},
    ForwardShape{.dim = 128,
                 .dim_v = 128,
                 .consumers = 2,
                 .block_keys = 128,
                 .key_stages = 3,
                 .value_stages = 2,
                 .query_stages = 1,
                 .staged_columns = 128,
                 .queries_in_registers = true},
    ForwardShape{.dim = 192,
                 .dim_v = 128,
                 .consumers = 2,
                 .block_keys = 128,
                 .key_stages = 2,
                 .value_stages = 2,
                 .query_stages = 1,
                 .staged_columns = 64,
                 .queries_in_registers = false},
    ForwardShape{.dim = 256,
                 .dim_v = 256,
                 .consumers = 2,
                 .block_keys = 64,
                 .key_stages = 2,
                 .value_stages = 2,
                 .query_stages = 1,
                 .staged_columns = 128,
                 .queries_in_registers = false},
};

// Each has kernels of its own, so that a call pays in neither instructions nor registers for what
// it does not use.
enum class Scores { kPlain, kModified, kBiased };

inline Scores scores_of(const ScoreRule& rule) {
  if (rule.is_plain()) return Scores::kPlain;
  return rule.bias ? Scores::kBiased : Scores::kModified;
}

}  // namespace softfuse::sm90
