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

  bool reads_fp8_queries(const auto& problem) const {
    return std::ranges::any_of(best_->attention, [&](const AttentionKernel* kernel) {
      return kernel->has_8_bit_gemms && problem.allows_fp8 &&
             objection_of(*kernel, problem).empty();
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
    const auto may_serve = [&](const Architecture& architecture) {
      return chosen_ == nullptr && reason_against(architecture).empty();
    };
    for_each_candidate([&](const Architecture& architecture, const auto& kernel) {
      if (!may_serve(architecture) || !objection_of(kernel, problem).empty()) return;
      best_ = &architecture;
      chosen_ = &kernel;
    });
    if (chosen_ == nullptr) {
      std::string objections;
      for_each_candidate([&](const Architecture& architecture, const auto& kernel) {
        if (may_serve(architecture))
          objections += (objections.empty() ? "" : "; ") + objection_of(kernel, problem);
      });
      reject("no kernel of \"", name(backend()), "\" serves this call: ", objections);
    }
    plan = chosen_->plan(problem, hardware_, context);
  }
  Call(const Call&) = delete;

  const Kernel<Problem, Plan>& chosen() const { return *chosen_; }

  // Completes what the plan says, with a sentence for each other kernel of this kind of device.
  Explanation explain(Explanation own, size_t workspace_bytes) const {
    for_each_candidate([&](const Architecture& architecture, const auto& kernel) {
      if (&kernel == chosen_) return;
      std::string reason = reason_against(architecture);
      if (reason.empty()) reason = objection_of(kernel, problem);
      own.reason += text(" The ", kernel.name, " was passed over, since ",
                         reason.empty() ? "an earlier one is faster" : reason, '.');
    });
    return {backend(), own.kernel, workspace_bytes, own.reason};
  }

  Problem problem;
  Context context;
  std::unique_ptr<Plan> plan;

 private:
  // The kernels for this kind of device and this precision, the fastest first.
  void for_each_candidate(auto visit) const {
    bool allows_8_bits = false;
    if constexpr (requires { problem.allows_fp8; }) allows_8_bits = problem.allows_fp8;
    for (const Architecture* architecture : architectures()) {
      if (architecture->device != hardware_.device.kind) continue;
      for (const auto* kernel : architecture->*kernels_) {
        if (allows_8_bits || !kernel->has_8_bit_gemms) visit(*architecture, *kernel);
      }
    }
  }

  Kernels kernels_;
  const Kernel<Problem, Plan>* chosen_ = nullptr;
};

}  // namespace softfuse
