// What the host hands to the kernel for wide heads and float32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/sm90/params.h"
#include "attention/sm90/wide/crew.h"

namespace softfuse::sm90::wide {

struct Params : ForwardParams {
  Crew crew;
  // Each 128 rows of each crew have this many bytes there.
  std::byte* weights;
  int64_t weight_bytes;
  int stagger_ns;  // Between the starts of each two crews and the next two
};

// Each is compiled in a file of its own. The biased kernels serve modified scores too.
template <Arithmetic kArithmetic, Scores kScores>
struct Kernel {
  static void launch(const Params& params, void* stream);
  // How many run at once on the current device.
  static int count_crews(int size);
};

}  // namespace softfuse::sm90::wide
