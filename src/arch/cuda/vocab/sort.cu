#include <cub/device/device_radix_sort.cuh>

#include "arch/cuda/status.h"
#include "arch/cuda/vocab/back_end.h"

namespace softfuse::vocab {

size_t run_sort(Sorting sorting, void* stream) {
  cuda::check(
      cub::DeviceRadixSort::SortPairsDescending(
          sorting.scratch, sorting.scratch_bytes, sorting.keys, sorting.spare_keys, sorting.items,
          sorting.order, sorting.count, 0, 8 * sizeof(float), static_cast<cudaStream_t>(stream)),
      "sort the vocabulary or the tokens");
  return sorting.scratch_bytes;
}

}  // namespace softfuse::vocab
