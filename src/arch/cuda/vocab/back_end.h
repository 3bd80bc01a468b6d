// What the loss has in common on every GPU: all but the products' main loop.
#pragma once

#include "arch/cuda/device.h"
#include "arch/cuda/repack.h"
#include "ops/vocab/back_end.h"

namespace softfuse::vocab {

class GpuBackEnd : public BackEnd {
 public:
  GpuBackEnd(int device, int sm_count, void* stream)
      : guard_(device), pairs_(sm_count / 2), stream_(stream) {}

  Abilities abilities(const Problem& problem) const override;
  std::string kernel_name(const Problem& problem) const override;

  void run(const AuxKernel& kernel, int items, int item_values) const override;
  void sort(const Sorting& sorting) const override;
  void clear(std::byte* bytes, size_t count) const override { cuda::clear(bytes, count, stream_); }

 protected:
  virtual int logit_columns(bool has_planes) const = 0;
  virtual cuda::RowReader reader() const = 0;

  cuda::DeviceGuard guard_;
  int pairs_;  // Of multiprocessors. One pair works on a square.
  void* stream_;

 private:
  static size_t sort_bytes(int count);
};

}  // namespace softfuse::vocab
