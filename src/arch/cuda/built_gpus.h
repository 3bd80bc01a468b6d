// Whether a build has code for a card. cmake/choose_gpus.cmake decides what it has.
#pragma once

#include <algorithm>
#include <span>
#include <string>

namespace softfuse::cuda {

// The entry that SOFTFUSE_GPUS lacks for that card, or nothing. No entry serves one before Ampere.
inline std::string missing_gpu(int major, std::span<const int> built_majors, int ptx_major) {
  const bool compiles_ptx = ptx_major > 0 && major > ptx_major;
  if (major < 8 || compiles_ptx || std::ranges::count(built_majors, major) > 0) return {};
  if (major == 9) return "90a";
  return major == 8 || major == 10 || major == 12 ? std::to_string(major * 10) : "90";
}

}  // namespace softfuse::cuda
