// Turns the queries' float32 sums into their gradient.
#include "arch/cuda/team.cuh"
#include "arch/sm80/attention_backward/params.h"
#include "ops/attention/backward/query_block.h"

namespace softfuse::backward::sm80 {
namespace {

// For each eight columns of each row of each patch: two of the values of one quad of lanes.
struct RoundQueries : Job {
  static constexpr bool kIsTeamwork = false;
  static constexpr int kRowItems = kPatchColumns / kOctet;
  static constexpr int kPatchItems = kPatchFloats / kOctet;

  template <class Team>
  SOFTFUSE_INLINE void run(int64_t item) const {
    const int octet = item % kRowItems;
    const int row = item / kRowItems % kWarpRows;
    const int64_t patch = item / kPatchItems;
    const float* const first = sums + patch * kPatchFloats + (4 * octet + row / 8 * 2) * 32;
    const float4 even = reinterpret_cast<const float4*>(first)[row % 8];
    const float4 odd = reinterpret_cast<const float4*>(first + 32)[row % 8];

    const int slot_patches = slot_rows() / kWarpRows * across;
    const auto place = static_cast<int>(patch % slot_patches);
    QuerySlot(*this, static_cast<int>(patch / slot_patches))
        .store(place / across * kWarpRows + row, place % across * kPatchColumns + octet * kOctet,
               {even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w});
  }

  const float* sums;
  int across;
};

}  // namespace

void launch_rounding(const Params& params, int columns, void* stream) {
  const int64_t rows = int64_t{params.problem.heads} * params.slot_count * params.slot_rows();
  cuda::launch_step(RoundQueries{params, params.query_sums, columns / kPatchColumns},
                    rows * columns / kOctet, stream);
}

}  // namespace softfuse::backward::sm80
