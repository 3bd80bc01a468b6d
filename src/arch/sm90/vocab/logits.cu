// The products that give logits.
#include "arch/cuda/vocab/logits.cuh"
#include "arch/sm90/gemm/kernel.cuh"
#include "arch/sm90/vocab/kernels.h"

namespace softfuse::loss::sm90 {
namespace {

struct MappedOut : cuda::MatrixMap {
  template <class Staging>
  SOFTFUSE_DEVICE void send(Staging& staging, int row, int column, int plane) const {
    staging.send(map, gemm::MatrixBox{true, row, plane}, column);
  }
};

template <class Epilogue, class Product>
void launch_with(const Product& product, const gemm::Queue& queue) {
  const Epilogue epilogue{
      {product.out ? cuda::make_matrix_map(product.out, kWarpRows) : cuda::MatrixMap{}}, product};
  gemm::launch<kLogitTeamwork, Along::kDepth, Along::kDepth>(product.hidden, product.weight,
                                                             product.shape, epilogue, queue);
}

}  // namespace

void launch(const ForwardProduct& product, const gemm::Queue& queue) {
  launch_with<ForwardEpilogue<MappedOut>>(product, queue);
}

void launch(const BackwardProduct& product, const gemm::Queue& queue) {
  launch_with<BackwardEpilogue<MappedOut>>(product, queue);
}

}  // namespace softfuse::loss::sm90
