// The GEMMs that give logits.
#include "arch/cuda/vocab/logits.cuh"
#include "arch/sm90/gemm/kernel.cuh"
#include "arch/sm90/vocab/kernels.h"

namespace softfuse::vocab::sm90 {
namespace {

struct MappedOut : cuda::MatrixMap {
  SOFTFUSE_DEVICE void send(auto& staging, int row, int column, int plane) const {
    staging.send(map, gemm::MatrixBox{true, row, plane}, column);
  }
};

template <class Gemm>
void launch_with(const Gemm& gemm, const gemm::Queue& queue) {
  const LogitEpilogue<MappedOut, Gemm> epilogue{
      {gemm.out ? cuda::make_matrix_map(gemm.out, kWarpRows) : cuda::MatrixMap{}}, gemm};
  gemm::launch<kLogitSchedule, Along::kDepth, Along::kDepth>(gemm.hidden, gemm.weight, gemm.shape,
                                                             epilogue, queue);
}

}  // namespace

void launch(const ForwardGemm& gemm, const gemm::Queue& queue) { launch_with(gemm, queue); }

void launch(const BackwardGemm& gemm, const gemm::Queue& queue) { launch_with(gemm, queue); }

}  // namespace softfuse::vocab::sm90
