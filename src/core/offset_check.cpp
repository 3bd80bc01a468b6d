#include "core/offset_check.h"

#include <cstdlib>
#include <string_view>
#include <vector>

#include "core/backend.h"
#include "core/errors.h"
#include "cuda/device.h"

namespace softfuse {
namespace {

// `side` is 'q' or 'k'.
void check_on_host(const Offsets& offsets, char side) {
  require(offsets[0] == 0, "cu_seqlens_", side, "[0] is ", offsets[0], "; it must be 0");
  for (int i = 0; i < offsets.sequences; ++i) {
    const int64_t begin = offsets[i];
    const int64_t end = offsets[i + 1];
    require(begin <= end && end <= offsets.tokens, "cu_seqlens_", side, '[', i + 1, "] is ", end,
            "; it must be from the offset before it, ", begin, ", to the ", offsets.tokens,
            " tokens of ", side);
    require(end - begin <= offsets.max_length, "max_seqlen_", side, " is ", offsets.max_length,
            "; it must be at least ", end - begin, ", the length of sequence ", i);
  }
}

bool checks_are_requested() {
  const char* setting = std::getenv("SOFTFUSE_CHECK");
  return setting != nullptr && std::string_view(setting) == "1";
}

}  // namespace

void check_offsets(const Batch& batch, Device device, const Context& context) {
  if (!batch.is_packed()) return;
  const bool on_cpu = device.kind == Device::Kind::kCpu;
  if (!on_cpu && !checks_are_requested()) return;

  for (auto [offsets, side] : {std::pair{batch.queries, 'q'}, std::pair{batch.keys, 'k'}}) {
    std::vector<std::byte> copy;
    if constexpr (kWithCuda) {
      if (!on_cpu) {
        const cuda::DeviceGuard guard(device.index);
        if (cuda::is_capturing(context.stream)) return;
        offsets.values =
            cuda::download(offsets.values, offsets.sequences + 1, copy, context.stream);
      }
    }
    check_on_host(offsets, side);
  }
}

}  // namespace softfuse
