// The 8-bit copy of k and v in the workspace, and what the host hands to the kernels around it.
#pragma once

#include "arch/cuda/tile/fragment_map.h"
#include "arch/sm90/attention/params.h"
#include "arch/sm90/attention_8bit/variants.h"

namespace softfuse::sm90::eight_bit {

SOFTFUSE_INLINE constexpr bool is_swizzled(int width) { return width % kPanelRowBytes == 0; }

// Where a byte lies in an operand of wgmma that has this many rows of this width.
SOFTFUSE_INLINE constexpr int operand_offset(int rows, int width, int row, int byte) {
  if (is_swizzled(width)) return swizzled_offset(rows, row, byte);
  return row / 8 * 8 * width + byte / 16 * kCoreBytes + row % 8 * 16 + byte % 16;
}

// Which of 16 keys stands at this place in a row of V^T. P then needs no exchange between threads
// on its way from an accumulator to an A operand.
SOFTFUSE_INLINE constexpr int key_at(int place) {
  return fragment_first_column(place / 4) + column_of_rank(place % 4);
}

// A block of K or of V^T is stored as shared memory holds it, and is followed by its scale.
SOFTFUSE_INLINE constexpr int block_bytes(int dim) { return kBlockKeys * dim + kCoreBytes; }

inline constexpr int kBlockWords = kBlockKeys / 32;

// Each KV head has a slot for each block of each sequence, and a last one that holds zeros.
struct Blocks {
  SOFTFUSE_INLINE static int first_slot(const Batch& batch, const Sequence& sequence) {
    return batch.is_packed() ? sequence.keys.begin / kBlockKeys + sequence.index
                             : sequence.index * ceil_div(batch.keys.tokens, kBlockKeys);
  }

  SOFTFUSE_INLINE std::byte* keys_at(int kv_head, int slot) const {
    return keys + (int64_t{kv_head} * slots + slot) * block_bytes(dim);
  }
  SOFTFUSE_INLINE std::byte* values_at(int kv_head, int slot) const {
    return values + (int64_t{kv_head} * slots + slot) * block_bytes(dim_v);
  }
  SOFTFUSE_INLINE uint32_t* live_words_at(const Mask& mask, int kv_head, int slot) const {
    return live_words + (int64_t{mask.varies_with_head ? kv_head : 0} * slots + slot) * kBlockWords;
  }

  int dim;  // These two are the kernel's.
  int dim_v;
  int slots;
  std::byte* keys = nullptr;
  std::byte* values = nullptr;
  uint32_t* live_words = nullptr;  // Under a mask, a bit for each key that some tile visits
  // Only for a packed batch.
  Sequence* sequences = nullptr;
  int* owners = nullptr;  // Each slot's sequence, or -1
};

// A key is stored as (k - mean) / factor, and a query as q * factor.
struct Channel {
  float mean;
  float factor;
};

struct Quantisation {
  SOFTFUSE_INLINE Channel* channels_of(const AttentionProblem& problem, int sequence,
                                       int kv_head) const {
    return channels + (int64_t{sequence} * problem.kv_heads + kv_head) * blocks.dim;
  }

  Blocks blocks;
  Channel* channels = nullptr;  // Only for 16-bit inputs
};

struct QuantiseParams : cuda::CommonParams, Quantisation {
  SOFTFUSE_INLINE Sequence sequence_at(int index) const {
    return problem.batch.is_packed() ? blocks.sequences[index]
                                     : problem.batch.dense_sequence(index);
  }

  // Any other key may hold anything, and must not reach a mean or a scale.
  SOFTFUSE_INLINE bool is_live(const Sequence& sequence, int kv_head, int key) const {
    if (key < problem.mask.band.first_live_key(sequence) || key >= sequence.keys.size())
      return false;
    if (blocks.live_words == nullptr) return true;
    const uint32_t* words =
        blocks.live_words_at(problem.mask, kv_head, Blocks::first_slot(problem.batch, sequence));
    return (words[key / 32] >> key % 32 & 1) != 0;
  }
};

struct Params : ForwardParams, Quantisation {};

// In the order in which they run, after the call's planner and its listing.
void launch_find_live_keys(const QuantiseParams& params, void* stream);
void launch_measure_channels(const QuantiseParams& params, void* stream);
void launch_quantise(const QuantiseParams& params, void* stream);
template <int kVariant, Scores kScores>
void launch_forward(const Params& params, void* stream);

}  // namespace softfuse::sm90::eight_bit
