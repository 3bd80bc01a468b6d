// Whether a build has code for one of AMD's cards.
#pragma once

#include <string>

#include "base/errors.h"

namespace softfuse::cdna {

// `target` is as HIP gives it, such as "gfx942:sramecc+:xnack-". `built` is a list with commas.
inline void check_is_built_for(Device device, const char* card, std::string target,
                               const std::string& built) {
  target = target.substr(0, target.find(':'));
  if (text(',', built, ',').find(text(',', target, ',')) != std::string::npos) return;
  const bool is_served = target == "gfx942" || target == "gfx950";
  fail(device, " is an ", card, ", of the target ", target,
       is_served ? text(", and this build has no code for it; build it again with ", target,
                        " in SOFTFUSE_GPUS")
                 : "; of AMD's GPUs, only gfx942 (MI300) and gfx950 (MI350) are served");
}

}  // namespace softfuse::cdna
