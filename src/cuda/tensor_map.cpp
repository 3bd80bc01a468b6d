#include "cuda/tensor_map.h"

#include <cudaTypedefs.h>

#include <algorithm>

#include "cuda/status.h"
#include "math/fragment_map.h"

namespace softfuse::cuda {
namespace {

// Looked up through the runtime, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "find cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

bool tma_can_address(const View<4>& view) {
  return view.rows_aligned_to(kTmaAlignmentBytes) &&
         std::ranges::all_of(view.stride_bytes, [](int64_t stride) {
           return 0 <= stride && stride < int64_t{1} << 40;
         });
}

CUtensorMap make_row_map(const View<4>& view, const std::array<int, 4>& shape, const RowBox& box) {
  static const auto encode = find_encoder();
  const auto size = [](int count) { return static_cast<cuuint32_t>(count); };
  const auto stride = [&](int axis) { return static_cast<cuuint64_t>(view.stride_bytes[axis]); };

  const auto [sequences, tokens, heads, columns] = shape;
  const cuuint64_t sizes[] = {size(columns), size(heads), size(box.frame_tokens), size(tokens),
                              size(sequences)};
  const cuuint64_t strides[] = {stride(2), stride(1), stride(1), stride(0)};
  const cuuint32_t box_sizes[] = {size(kPanelRowBytes / size_of(view.dtype)), size(box.heads),
                                  size(box.tokens), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};

  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, view.data, sizes, strides, box_sizes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA could not encode a tensor map: driver error ", status);
  return map;
}

}  // namespace softfuse::cuda
