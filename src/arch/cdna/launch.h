// Launches through the HIP runtime, for code that must compile without its headers.
#pragma once

namespace softfuse::cdna {

struct Grid {
  int workgroups;
  int work_items;  // In each, and whole waves
  int lds_bytes;
};

// The kernel has one argument.
void launch_kernel(const void* kernel, const void* argument, Grid grid, void* stream);

}  // namespace softfuse::cdna
