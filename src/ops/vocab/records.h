// What the passes remember about tokens, and what the forward pass saves for the backward pass.
#pragma once

#include "base/gemm_shape.h"
#include "ops/vocab/problem.h"

namespace softfuse::vocab {

inline constexpr int kNone = -1;

struct Token {
  // Of a finished token. The log is taken this way so that a small loss keeps its digits.
  SOFTFUSE_INLINE double log_sum() const { return log1p(others + expm1(target_gap())); }
  SOFTFUSE_INLINE double sum() const { return others + exp(target_gap()); }
  SOFTFUSE_INLINE double lse() const { return top + log_sum(); }
  SOFTFUSE_INLINE double log_prob() const { return target_gap() - log_sum(); }
  SOFTFUSE_INLINE double target_gap() const { return static_cast<double>(target_logit) - top; }

  int position;
  int vocab_id;        // kNone if the target is outside the vocabulary
  int column;          // The id's place in the order in which the vocabulary is multiplied
  float estimate;      // Of the target's logit
  float target_logit;  // As the GEMM gave it, so that it agrees with the others to the last bit
  float top;           // The largest of the logits so far and an estimate that serves
  double others;       // The sum so far of exp(logit - top), but for the target's
};

// The same for results that only some calls want.
struct TokenExtras {
  double moment = 0;           // The sum of exp(logit - top) (logit - top), but for the target's
  double weighted_logits = 0;  // The sum of class weight x (logit - estimate)
  float largest = -kInfinity;
  int argmax = INT_MAX;
};

// What the backward pass needs of a token that has a teacher.
struct alignas(8) Comparison {
  // Apart, so that large logits lose no digit.
  struct Lse {
    SOFTFUSE_INLINE auto log_softmax(auto logit) const { return (logit - top) - log_sum; }

    float top;
    float log_sum;
  };

  Lse student;
  Lse teacher;
  float divergence = 0;
  MeanRatio mean{};
};

// The upstream gradients of a position's ids, summed.
struct IdGradients {
  double of_target;
  double of_others;
  double others_size;  // The sum of their sizes
};

struct Totals {
  int tokens;
  double loss_factor;  // 1 over the denominator
  double z_loss_factor;
  double class_weights;  // Their sum
};

// python/softfuse/_vocab_ops.py knows its size too, for the compiler.
struct Saved {
  static size_t bytes_for(const Problem& problem) {
    const size_t vocab_size = problem.vocab_size;
    const size_t positions = problem.positions;
    const size_t tiles =
        ceil_div<size_t>(positions, kGemmTileSize) * ceil_div<size_t>(vocab_size, kGemmTileSize);
    return sizeof(Totals) + positions * (sizeof(Token) + sizeof(int) + sizeof(float)) +
           (problem.has_teacher() ? positions * sizeof(Comparison) : 0) +
           (problem.is_filtered() ? round_up(vocab_size * sizeof(int) + tiles, alignof(Totals))
                                  : 0);
  }

  Saved(const Problem& problem, std::byte* bytes)
      : totals(reinterpret_cast<Totals*>(bytes)),
        tokens(reinterpret_cast<Token*>(totals + 1)),
        token_at(reinterpret_cast<int*>(tokens + problem.positions)),
        entropy(reinterpret_cast<float*>(token_at + problem.positions)) {
    if (problem.has_teacher())
      comparisons = reinterpret_cast<Comparison*>(entropy + problem.positions);
    if (!problem.is_filtered()) return;
    order = reinterpret_cast<int*>(entropy + problem.positions);
    needed = {reinterpret_cast<uint8_t*>(order + problem.vocab_size),
              ceil_div(problem.vocab_size, kGemmTileSize), 1};
  }

  SOFTFUSE_INLINE int vocab_id_in(int column) const { return order ? order[column] : column; }

  Totals* totals;
  Token* tokens;
  int* token_at;                      // For each position, or kNone
  float* entropy;                     // For each position, with statistics
  Comparison* comparisons = nullptr;  // For each token, with a teacher
                                      // With a filter only.
  int* order = nullptr;               // The vocabulary id in each column
  NeededTiles needed;                 // Of the [token, column] logits
};

// The logits of one token block and one vocabulary block, which a pass takes at a time.
struct Chunk {
  Extent tokens;
  Range columns;
};

}  // namespace softfuse::vocab
