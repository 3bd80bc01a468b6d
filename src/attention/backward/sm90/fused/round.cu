// Turns the fused kernel's float32 sums into gradients.
#include "attention/backward/query_slot.h"
#include "attention/backward/sm90/fused/params.h"
#include "cuda/team.cuh"
#include "math/fragment_map.h"

namespace softfuse::backward::fused {
namespace {

// The queries' items come first, and then those of any split keys.
struct RoundSums : Job {
  static constexpr bool kIsTeamwork = false;
  static constexpr int kSquareItems = kSquareFloats / (2 * kOctet);

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    item < query_items ? round_queries(item) : round_key(item - query_items);
  }

  // For each eight columns of two rows of each square: what one quad of lanes held.
  SOFTFUSE_INLINE void round_queries(int64_t item) const {
    const int octet = item % 8;
    const int quad = item / 8 % 8;
    const int warp = item / 64 % 4;
    const int64_t square_index = item / kSquareItems;
    const auto run = static_cast<int>(
        sums.shape.squares() == 2 ? square_index / 2 : square_index / sums.shape.squares());
    const auto square = static_cast<int>(square_index - int64_t{run} * sums.shape.squares());
    const bool has_sums = sums.tiles_added[square_index - square + square % 2] != 0;
    const auto* const lanes =
        reinterpret_cast<const float4*>(sums.of_queries + square_index * kSquareFloats) +
        (warp * 8 + octet) * 32 + quad * 4;
    Octet rows[2];
    for (int lane = 0; lane < 4; ++lane) {
      const float4 values = has_sums ? lanes[lane] : float4{};
      rows[0].values[2 * lane] = values.x;
      rows[0].values[2 * lane + 1] = values.y;
      rows[1].values[2 * lane] = values.z;
      rows[1].values[2 * lane + 1] = values.w;
    }

    const QuerySlot slot(*this, run);
    const int column = square % sums.shape.panels() * kSquareSide + octet * kOctet;
    for (int own = 0; own < 2; ++own) {
      const int row = square / sums.shape.panels() * kSquareSide + warp * kWarpRows +
                      fragment_row(4 * quad, own);
      slot.store(row, column, rows[own]);
    }
  }

  // For each eight columns of a key's two gradients. It adds the splits in order.
  SOFTFUSE_INLINE void round_key(int64_t item) const {
    const Offsets& keys = problem.batch.keys;
    const int octets = sums.shape.key_columns() / kOctet;
    const int column = static_cast<int>(item % octets) * kOctet;
    const auto head = static_cast<int>(item / octets % problem.kv_heads);
    const auto key = static_cast<int>(item / octets / problem.kv_heads);
    const int outer = key / keys.tokens;
    const int token = key % keys.tokens;
    if (has_bad_offsets() || (keys.values && token >= keys[keys.sequences])) return;

    const Row splits = Row::of_floats(sums.key_row(*this, outer, token, head, 0), 0);
    Octet sum{};
#pragma unroll 4
    for (int split = 0; split < sums.splits; ++split) {
      sum.add(splits.load_whole<float>(split * sums.shape.key_columns() + column));
    }
    if (column < sums.shape.dim) {
      sum.scale(problem.rule.scale);
      row_of(gradients.k, problem.dim, outer, token, head).store(column, sum);
    } else {
      row_of(gradients.v, problem.dim_v, outer, token, head).store(column - sums.shape.dim, sum);
    }
  }

  Sums sums;
  int64_t query_items;
};

}  // namespace

void launch_rounding(const Job& job, const Sums& sums, void* stream) {
  const int64_t query_items =
      sums.square_index(job, job.problem.heads, 0, 0) * RoundSums::kSquareItems;
  const auto [outer, tokens, heads, octets] =
      job.problem.key_shape(sums.splits > 1 ? sums.shape.key_columns() / kOctet : 0);
  cuda::launch_step(RoundSums{job, sums, query_items},
                    query_items + int64_t{outer} * tokens * heads * octets, stream);
}

}  // namespace softfuse::backward::fused
