// What the loss has in common on every GPU: all but the GEMM's mainloop.
#pragma once

#include "arch/cuda/device.h"
#include "arch/cuda/repack.h"
#include "ops/vocab/back_end.h"

namespace softfuse::vocab {

// Without scratch it only says how much it needs.
size_t run_sort(Sorting sorting, void* stream);

class GpuBackEnd : public BackEnd {
 public:
  GpuBackEnd(const Problem& /*problem*/, const Hardware& hardware, const Context& context)
      : guard_(hardware.device.index), hardware_(hardware), context_(context) {}

  Abilities abilities(const Problem& problem) const override;
  std::string kernel_name(const Problem& problem) const override;

  void run(const AuxKernel& kernel, int64_t items, int item_values) const override;
  void sort(const Sorting& sorting) const override;

 protected:
  virtual int logit_columns(bool has_planes) const = 0;
  virtual cuda::RowReader reader() const = 0;

  HeadForm form_of(const Rows& rows, bool is_filtered) const;

  // One pair of SMs works on a tile.
  int pairs() const { return hardware_.sm_count / 2; }

  cuda::DeviceGuard guard_;
  Hardware hardware_;
  const Context& context_;
};

}  // namespace softfuse::vocab
