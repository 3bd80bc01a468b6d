// The entry point that packs a boolean tensor into a `BlockMask`.
#include "api/registry.h"
#include "base/outputs.h"
#include "ops/attention/mask/checks.h"

namespace softfuse {

void pack_mask(const Tensor& keep, const BlockMask& mask, const Context& context) {
  const Argument source("keep", keep);
  MaskPacking packing = packing_of(source.has_type({DType::kBool}).has_rank(4, "[B, Hq, Sq, Sk]"));
  require(
      mask.block_queries == BlockMask::kSide && mask.block_keys == BlockMask::kSide && mask.bits,
      "the mask must have bits, and blocks of ", BlockMask::kSide, " x ", BlockMask::kSide);
  Outputs outputs({{"keep", keep}});
  const auto write = [&](const char* name, const Tensor& tensor, DType dtype, const Dims& shape,
                         const char* axes) {
    outputs.write(name, tensor, dtype, shape, axes);
    const Dims strides = Tensor::contiguous(nullptr, dtype, shape).strides;
    for (int axis = 0; axis < shape.rank() && packing.items() > 0; ++axis) {
      require(shape[axis] == 1 || tensor.strides[axis] == strides[axis], name,
              " must be contiguous");
    }
    return tensor.data;
  };
  packing.states = static_cast<uint32_t*>(
      write("blocks", mask.blocks, DType::kInt32,
            {keep.shape[0], keep.shape[1], packing.blocks(2), packing.blocks(3)},
            "[B, Hq, block rows, block columns]"));
  packing.bits = static_cast<uint64_t*>(write(
      "bits", *mask.bits, DType::kInt64, {packing.items(), BlockMask::kWords}, "[blocks, 68]"));
  Target(keep.device).run_rows(&packing, context);
}

}  // namespace softfuse
