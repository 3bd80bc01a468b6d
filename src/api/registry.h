// Chooses the kernel that serves a call, and tells why each other one was passed over.
#pragma once

#include <algorithm>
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
  // A negative index names no device, for a call that is only explained.
  // Throws, and says why, if no architecture runs on the device or the forced one does not.
  explicit Target(Device device, std::optional<Backend> forced = {});

  Device device() const { return hardware_.device; }
  Backend backend() const { return best_->backend; }
  void run_rows(RowWork work, const Context& context) const {
    best_->run_rows(work, hardware_.device, context);
  }

  bool reads_fp8_queries(const AttentionProblem& problem) const {
    return std::ranges::any_of(best_->attention, [&](const AttentionKernel* kernel) {
      return kernel->reads_fp8_queries && objection_of(*kernel, problem).empty();
    });
  }

 protected:
  static std::span<const Architecture* const> architectures();
  // Empty if it may serve this call.
  std::string reason_against(const Architecture& architecture) const;

  std::string objection_of(const auto& kernel, const auto& problem) const {
    std::string refusal = kernel.refusal ? kernel.refusal(problem) : "";
    const char* drawback = forced_ || !kernel.drawback ? nullptr : kernel.drawback(problem);
    return refusal.empty() && drawback != nullptr ? drawback : refusal;
  }

  Hardware hardware_;
  std::optional<Backend> forced_;
  const Architecture* best_ = nullptr;
};

// A checked problem, and the plan of the first kernel that serves it. Running, sizing and
// explaining all read that one plan, so what is explained is what runs.
template <class Problem, class Plan>
class Call : public Target {
 public:
  // An operator's list in `Architecture`.
  using Kernels = std::initializer_list<const Kernel<Problem, Plan>*> Architecture::*;

  Call(Kernels kernels, const Problem& checked, Device device, std::optional<Backend> forced)
      : Target(device, forced), problem(checked), kernels_(kernels) {
    // A limit of all the device's SMs is none.
    if constexpr (requires { problem.max_sms; }) {
      if (problem.max_sms >= hardware_.sm_count) problem.max_sms = INT32_MAX;
    }
    std::string objections;
    for (const Architecture* architecture : architectures()) {
      if (architecture->device != hardware_.device.kind || !reason_against(*architecture).empty())
        continue;
      for (const auto* kernel : architecture->*kernels) {
        if (const std::string objection = objection_of(*kernel, problem); !objection.empty()) {
          objections += (objections.empty() ? "" : "; ") + objection;
          continue;
        }
        best_ = architecture;
        chosen_ = kernel;
        plan = kernel->plan(problem, hardware_, context);
        return;
      }
    }
    reject("no kernel of \"", name(backend()), "\" serves this call: ", objections);
  }
  Call(const Call&) = delete;

  // Completes what the plan says, with a sentence for each other kernel of this kind of device.
  Explanation explain(Explanation own, size_t workspace_bytes) const {
    for (const Architecture* architecture : architectures()) {
      for (const auto* kernel : architecture->*kernels_) {
        if (architecture->device != hardware_.device.kind || kernel == chosen_) continue;
        std::string reason = reason_against(*architecture);
        if (reason.empty()) reason = objection_of(*kernel, problem);
        own.reason += text(" The ", kernel->name, " was passed over, since ",
                           reason.empty() ? "an earlier one is faster" : reason, '.');
      }
    }
    return {backend(), own.kernel, workspace_bytes, own.reason};
  }

  Problem problem;
  Context context;
  std::unique_ptr<Plan> plan;

 private:
  Kernels kernels_;
  const Kernel<Problem, Plan>* chosen_ = nullptr;
};

}  // namespace softfuse
