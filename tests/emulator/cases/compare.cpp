#include "cases/compare.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <span>

#include "arch/sm80/tile/occupancy.h"
#include "base/errors.h"
#include "machine/cta.h"

namespace softfuse::emulator {
namespace {

// Relative to an element's size plus the typical size in its row and in its tensor.
float tolerance_of(Arithmetic arithmetic, DType output) {
  if (output == DType::kInt64) return 0;
  if (is_float8(output)) return 0x1p-3F;
  if (output == DType::kBFloat16) return 0x1p-6F;
  return output == DType::kFloat16 || arithmetic == Arithmetic::kTf32 ? 0x1p-9F : 0x1p-17F;
}

// Of the finite ones: a row without keys has an lse of minus infinity.
float root_mean_square(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += std::isfinite(value) ? value * value : 0;
  return static_cast<float>(std::sqrt(sum / static_cast<double>(values.size())));
}

testing::AssertionResult are_close(const Tensor& actual, const Tensor& expected, float tolerance) {
  const std::vector<float> got = values_of(actual);
  const std::vector<float> wanted = values_of(expected);
  const size_t columns = expected.shape.rank() == 0 ? 1 : expected.shape[-1];
  if (columns == 0) return testing::AssertionFailure() << "it is empty";
  const float tensor_size = root_mean_square(wanted);
  std::vector<size_t> wrong;
  for (size_t row = 0; row < wanted.size(); row += columns) {
    const float typical = tensor_size + root_mean_square({&wanted[row], columns});
    for (size_t i = row; i < row + columns; ++i) {
      const float error = std::abs(got[i] - wanted[i]) / (std::abs(wanted[i]) + typical);
      if (got[i] != wanted[i] && !(error <= tolerance)) wrong.push_back(i);
    }
  }
  if (wrong.empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << text(wrong.size(), " of ", wanted.size(), " elements differ; the first, in row ",
                 wrong[0] / columns, " and column ", wrong[0] % columns, ", is ", got[wrong[0]],
                 " for ", wanted[wrong[0]]);
}

unsigned first_seed() {
  const char* const setting = std::getenv("SOFTFUSE_EMULATOR_SEED");
  return setting == nullptr ? 0 : std::stoul(setting);
}

}  // namespace

void expect_same_as_cpu(Arithmetic arithmetic, const std::function<void(Tensors&)>& call,
                        const std::vector<Hardware>& gpus) {
  ASSERT_FALSE(gpus.empty());
  Tensors on_cpu(Device::cpu());
  call(on_cpu);
  ASSERT_FALSE(on_cpu.outputs().empty());

  unsigned seed = first_seed();
  for (const Hardware& gpu : gpus) {
    SCOPED_TRACE(text("compute capability ", gpu.major, '.', gpu.minor, ", seed ", seed));
    reset_gpu(gpu, seed++);
    Tensors on_gpu(gpu.device);
    ASSERT_NO_THROW(call(on_gpu));
    ASSERT_FALSE(launches().empty());
    for (size_t i = 0; i < on_cpu.outputs().size(); ++i) {
      const auto& [name, expected, slack] = on_cpu.outputs()[i];
      EXPECT_TRUE(are_close(on_gpu.outputs().at(i).tensor, expected,
                            slack * tolerance_of(arithmetic, expected.dtype)))
          << name;
    }
  }
}

bool has_launched(int warps, const mma::Footprint& footprint) {
  const int bytes = footprint.bytes(mma::fit(footprint, gpu_hardware().shared).stages);
  return std::ranges::any_of(launches(), [&](const LaunchShape& launch) {
    return launch.threads == warps * 32 && launch.shared_bytes == bytes;
  });
}

DType dtype_of(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kBFloat16) return DType::kBFloat16;
  return arithmetic == Arithmetic::kFloat16 ? DType::kFloat16 : DType::kFloat32;
}

std::optional<Precision> precision_of(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kTf32 ? std::optional(Precision::kTf32) : std::nullopt;
}

}  // namespace softfuse::emulator
