#include "arch/sm90/tensor_map.h"

#include "arch/cuda/driver.h"
#include "arch/cuda/tile/fragment_map.h"

namespace softfuse::cuda {
namespace {

// Innermost axis first. It has no stride, since its elements are neighbours.
struct Axis {
  int size;
  int64_t stride_bytes;
  int box_size;
};

CUtensorMapDataType stored_type(DType dtype) {
  if (dtype == DType::kFloat32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  return is_float8(dtype) ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

CUtensorMap encode_map(std::byte* data, CUtensorMapDataType type, const std::array<Axis, 5>& axes,
                       bool is_swizzled = true) {
  static const auto encode =
      find_in_driver<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  cuuint64_t sizes[5];
  cuuint64_t strides[5];
  cuuint32_t box_sizes[5];
  for (size_t i = 0; i < axes.size(); ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].stride_bytes;
    box_sizes[i] = axes[i].box_size;
  }
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};

  CUtensorMap map;
  const CUresult status = encode(
      &map, type, 5, data, sizes, strides + 1, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "encode a tensor map");
  return map;
}

}  // namespace

CUtensorMap make_row_map(const View<4>& view, const std::array<int, 4>& shape, const RowBox& box) {
  const auto [sequences, tokens, heads, columns] = shape;
  const auto& strides = view.stride_bytes;
  return encode_map(view.data,
                    box.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : stored_type(view.dtype),
                    {{{columns, 0, kPanelRowBytes / size_of(view.dtype)},
                      {heads, strides[2], box.heads},
                      {box.frame_tokens, strides[1], box.tokens},
                      {tokens, strides[1], 1},
                      {sequences, strides[0], 1}}});
}

CUtensorMap make_page_map(const View<4>& cache, const std::array<int, 4>& shape, PageBox box) {
  const auto [pages, page_size, heads, columns] = shape;
  const auto& strides = cache.stride_bytes;
  return encode_map(cache.data, stored_type(cache.dtype),
                    {{{columns, 0, box.columns},
                      {page_size, strides[1], box.slots},
                      {heads, strides[2], 1},
                      {pages, strides[0], 1},
                      {1, 0, 1}}},
                    box.is_swizzled);
}

MatrixMap make_matrix_map(const Matrix& matrix, int box_rows) {
  const bool is_paneled = matrix.is_paneled();
  const int panels = is_paneled ? ceil_div(matrix.columns, kPanelColumns) : 1;
  return {encode_map(matrix.data, stored_type(matrix.dtype),
                     {{{is_paneled ? kPanelColumns : matrix.columns, 0, kPanelColumns},
                       {matrix.rows, matrix.row_bytes, box_rows},
                       {panels, matrix.panel_bytes, 1},
                       {matrix.planes, matrix.plane_bytes, 1},
                       {1, 0, 1}}}),
          is_paneled};
}

}  // namespace softfuse::cuda
