// Writes the 8-bit blocks of K and of V^T. A CTA takes one block, with 64 values for each thread.
//
// 16-bit keys become INT8 and 16-bit values FP8, with a scale for each block. FP8 ones only move.
#include "arch/cuda/team.cuh"
#include "arch/sm90/attention_8bit/numbers.cuh"
#include "arch/sm90/attention_8bit/params.h"

namespace softfuse::sm90::eight_bit {
namespace {

constexpr int kThreadValues = 64;
constexpr int kMostThreads = kBlockKeys * kWidestTensor / kThreadValues;

template <class Stored>
class BlockWriter {
 public:
  SOFTFUSE_DEVICE BlockWriter(const QuantiseParams& params, const Sequence& sequence, int kv_head,
                              int slot, const bool (&is_live)[kBlockKeys])
      : params_(params), sequence_(sequence), kv_head_(kv_head), slot_(slot), is_live_(is_live) {}

  // A thread has 16 channels of 4 keys.
  SOFTFUSE_DEVICE void write_keys() const {
    const int dim = params_.blocks.dim;
    const int column = threadIdx.x % (dim / 16) * 16;
    const int first = threadIdx.x / (dim / 16) * 4;
    Run<Stored, 16> rows[4];
    load(rows, problem().k, problem().dim, first, column);
    std::byte* const block = params_.blocks.keys_at(kv_head_, slot_);
    const auto vec = [&](int key) -> uint4& {
      return *reinterpret_cast<uint4*>(block +
                                       operand_offset(kBlockKeys, dim, first + key, column));
    };

    if constexpr (kIsFp8) {
      // The softmax takes only the size of a scale.
      const float scale = problem().key_scale.of(kv_head_);
      for (int key = 0; key < 4; ++key) vec(key) = rows[key].bytes(scale < 0);
      write_scale(block, dim, fabsf(scale));
    } else {
      const Channel* channels = params_.channels_of(problem(), sequence_.index, kv_head_) + column;
      float values[4][16];
      LargestSize largest;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const Channel channel = channels[i];
        const float inverse = __frcp_rn(channel.factor);
        for (int key = 0; key < 4; ++key) {
          values[key][i] = is_live_[first + key] ? (rows[key][i] - channel.mean) * inverse : 0;
          largest.add(values[key][i]);
        }
      }
      const float scale = over_cta(largest) / kLargest<int8_t>;
      const float inverse = 1 / scale;
#pragma unroll
      for (int key = 0; key < 4; ++key)
        vec(key) = narrow_vec<int8_t>([&](int i) { return values[key][i] * inverse; });
      write_scale(block, dim, scale);
    }
  }

  // A thread has 4 channels of 16 keys. Two neighbours fill a sector.
  SOFTFUSE_DEVICE void write_values() const {
    const int dim = params_.blocks.dim_v;
    const int column = threadIdx.x / 2 % (dim / 4) * 4;
    const int first = (threadIdx.x / (dim / 2) * 2 + threadIdx.x % 2) * 16;
    const bool has_keys = first < kBlockKeys;
    Run<Stored, 4> rows[16];
    load(rows, problem().v, has_keys ? problem().dim_v : 0, first % kBlockKeys, column);

    float scale = problem().value_scale.of(kv_head_);
    if constexpr (!kIsFp8) {
      LargestSize largest;
#pragma unroll
      for (int i = 0; i < kThreadValues; ++i) largest.add(rows[i / 4][i % 4]);
      scale = over_cta(largest) / kLargest<Float8E4M3>;
    }
    const float inverse = kIsFp8 ? 1 : 1 / scale;
    std::byte* const block = params_.blocks.values_at(kv_head_, slot_);
#pragma unroll
    for (int own = 0; own < 4 && has_keys; ++own) {
      *reinterpret_cast<uint4*>(block + operand_offset(dim, kBlockKeys, column + own, first)) =
          narrow_vec<Float8E4M3>([&](int i) { return rows[key_at(i)][own] * inverse; });
    }
    write_scale(block, dim, scale);
  }

 private:
  static constexpr bool kIsFp8 = sizeof(Stored) == 1;

  SOFTFUSE_DEVICE const AttentionProblem& problem() const { return params_.problem; }

  template <class Rows, int kKeys>
  SOFTFUSE_DEVICE void load(Rows (&rows)[kKeys], const View<4>& tensor, int columns, int first,
                            int column) const {
    const int64_t block = slot_ - Blocks::first_slot(problem().batch, sequence_);
    const std::byte* const row =
        tensor.at(problem().batch.outer_index(sequence_),
                  sequence_.keys.begin + block * kBlockKeys + first, kv_head_);
#pragma unroll
    for (int key = 0; key < kKeys; ++key)
      rows[key].load(row + key * tensor.stride_bytes[1], column,
                     is_live_[first + key] ? columns : 0);
  }

  static SOFTFUSE_DEVICE float over_cta(LargestSize own) {
    __shared__ int of_warps[kMostThreads / ptx::kWarpThreads];
    own.bits = __reduce_max_sync(ptx::kAllLanes, own.bits);
    if (ptx::lane() == 0) of_warps[threadIdx.x / ptx::kWarpThreads] = own.bits;
    __syncthreads();
    own.bits =
        __reduce_max_sync(ptx::kAllLanes, of_warps[ptx::lane() % (blockDim.x / ptx::kWarpThreads)]);
    return own.value();
  }

  static SOFTFUSE_DEVICE void write_scale(std::byte* block, int dim, float scale) {
    if (threadIdx.x < kCoreBytes / sizeof(float))
      reinterpret_cast<float*>(block + kBlockKeys * dim)[threadIdx.x] = scale;
  }

  const QuantiseParams& params_;
  const Sequence& sequence_;
  int kv_head_;
  int slot_;
  const bool (&is_live_)[kBlockKeys];
};

template <class Stored>
__global__ __launch_bounds__(kMostThreads) void quantise(
    const __grid_constant__ QuantiseParams params) {
  __shared__ bool is_live[kBlockKeys];
  const AttentionProblem& problem = params.problem;
  const Batch& batch = problem.batch;
  // Heads are neighbours in the usual layout.
  const int kv_head = blockIdx.x / 2 % problem.kv_heads;
  const int slot = blockIdx.x / 2 / problem.kv_heads;
  ptx::griddepcontrol_wait();
  ptx::launch_dependents();

  Sequence sequence;
  if (slot + 1 < params.blocks.slots) {
    const int index = batch.is_packed() ? params.blocks.owners[slot]
                                        : slot / ceil_div(batch.keys.tokens, kBlockKeys);
    if (index < 0) return;
    sequence = params.sequence_at(index);
  }
  if (threadIdx.x < kBlockKeys) {
    const int block = sequence.keys.is_empty() ? 0 : slot - Blocks::first_slot(batch, sequence);
    is_live[threadIdx.x] = params.is_live(sequence, kv_head, block * kBlockKeys + threadIdx.x);
  }
  __syncthreads();
  const BlockWriter<Stored> writer(params, sequence, kv_head, slot, is_live);
  blockIdx.x % 2 == 0 ? writer.write_keys() : writer.write_values();
}

}  // namespace

void launch_quantise(const QuantiseParams& params, void* stream) {
  const Blocks& blocks = params.blocks;
  const cuda::Launch shape{2 * blocks.slots * params.problem.kv_heads,
                           kBlockKeys * blocks.dim / kThreadValues, stream};
  if (is_float8(params.problem.k.dtype)) return cuda::launch<quantise<Float8E4M3>>(shape, params);
  with_half_type(params.problem.k.dtype,
                 [&](auto type) { cuda::launch<quantise<decltype(type)>>(shape, params); });
}

}  // namespace softfuse::sm90::eight_bit
