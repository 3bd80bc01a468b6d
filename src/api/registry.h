// Chooses the kernel that serves a call, and tells why each other one was passed over.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/errors.h"
#include "ops/architecture.h"

namespace softfuse {

// Entry points test this with `if constexpr`, so a build without CUDA needs no stubs.
inline constexpr bool kWithCuda = SOFTFUSE_WITH_CUDA;

// A call's device, and the back end that the caller may have forced.
class Target {
 public:
  // Throws, and says why, if no architecture runs on the device or the forced one does not.
  explicit Target(Device device, std::optional<Backend> forced = {});

  Backend backend() const { return best_->backend; }
  void run_rows(RowWork work, const Context& context) const {
    best_->run_rows(work, hardware_.device, context);
  }

  // `kernels` is an operator's list in `Architecture`. If `passed_over` is given, it gets a
  // sentence for each kernel of this kind of device that is not the chosen one.
  template <class Problem, class Plan>
  std::unique_ptr<Plan> plan(std::span<const Kernel<Problem, Plan>* const> Architecture::*kernels,
                             const Problem& problem, const Context& context,
                             std::string* passed_over = nullptr) const {
    const Kernel<Problem, Plan>* chosen = nullptr;
    std::string refusals;
    for (const Architecture* architecture : architectures()) {
      if (architecture->device != hardware_.device.kind) continue;
      for (const auto* kernel : architecture->*kernels) {
        const std::string reason = reason_against(*architecture, *kernel, problem, refusals);
        if (reason.empty() && chosen == nullptr) {
          chosen = kernel;
          if (passed_over == nullptr) return chosen->plan(problem, hardware_, context);
        } else {
          tell(passed_over, kernel->name, reason);
        }
      }
    }
    if (chosen == nullptr)
      reject("no kernel of \"", name(backend()), "\" serves this call: ", refusals);
    return chosen->plan(problem, hardware_, context);
  }

 private:
  static std::span<const Architecture* const> architectures();
  // Empty if it may serve this call.
  std::string reason_against(const Architecture& architecture) const;
  // The same for one of its kernels. A refusal is also added to `refusals`.
  template <class Problem, class Plan>
  std::string reason_against(const Architecture& architecture, const Kernel<Problem, Plan>& kernel,
                             const Problem& problem, std::string& refusals) const {
    if (std::string reason = reason_against(architecture); !reason.empty()) return reason;
    if (std::string refusal = kernel.refusal ? kernel.refusal(problem) : ""; !refusal.empty()) {
      refusals += (refusals.empty() ? "" : "; ") + refusal;
      return refusal;
    }
    const char* drawback = forced_ || !kernel.drawback ? nullptr : kernel.drawback(problem);
    return drawback != nullptr ? drawback : "";
  }
  static void tell(std::string* passed_over, const char* kernel, const std::string& reason);

  Hardware hardware_;
  std::optional<Backend> forced_;
  const Architecture* best_ = nullptr;
};

}  // namespace softfuse
