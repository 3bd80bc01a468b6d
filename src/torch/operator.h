// Defines a PyTorch operator from a function `void body(Call&, const Arguments&)`.
//
// `Arguments::bind(Binder&)` names each argument and its field, once. The schema follows from that
// list, and so does the unpacking of a call. Python reads the names from the schema.
#pragma once

#include <type_traits>

#include "call.h"

namespace softfuse::binding {

// Writes a schema; or given a stack, fills the fields from it.
class Binder {
 public:
  Binder() = default;
  // The fields past the stack's values are left as they are.
  Binder(StableIValue* stack, uint64_t values) : next_(stack), end_(stack + values) {
    kept_alive_.reserve(8);
  }

  void operator()(const char* name, auto& field) {
    next_ ? take(name, field) : declare(type_of(field), name, default_of(field));
  }
  // The compiler keeps a size symbolic.
  void size(const char* name, std::optional<int64_t>& field) {
    next_ ? take(name, field) : declare("SymInt?", name, "None");
  }
  // A schema has no unions, so these are two arguments, of which at most one is given.
  template <class Number>
  void tensor_or_number(const char* name, const char* number_name,
                        std::optional<std::variant<Number, Tensor>>& field) {
    std::optional<Tensor> tensor;
    std::optional<Number> number;
    (*this)(name, tensor);
    (*this)(number_name, number);
    if (number) field = *number;
    if (tensor) field = *tensor;
  }

  void output(const char* name, Tensor& field, bool is_written = true) {
    if (next_ || !is_written) return (*this)(name, field);
    declare(std::string("Tensor(") + next_alias_++ + "!)", name, "");
  }

  // PyTorch takes up to 0.1 us over each argument of a schema, even for None. So those from here on
  // have defaults, and an overload named "short" lacks them.
  void start_rare() { short_schema_ = schema_; }

  const std::string& schema() const { return schema_; }
  const std::string& short_schema() const { return short_schema_; }
  // Nothing throws before this, since the arguments that were not taken yet would leak.
  void check() const {
    if (!complaint_.empty()) throw std::invalid_argument(complaint_);
  }

 private:
  template <class T>
  static std::string type_of(const std::optional<T>&) {
    return type_of(T{}) + "?";
  }
  template <class T>
  static std::string type_of(const T&) {
    if (std::is_same_v<T, Tensor>) return "Tensor";
    return std::is_same_v<T, bool> ? "bool" : std::is_same_v<T, double> ? "float" : "int";
  }
  static std::string default_of(const auto& /*optional*/) { return "None"; }
  static std::string default_of(bool /*flag*/) { return "False"; }
  static std::string default_of(int64_t number) { return std::to_string(number); }
  void declare(const std::string& type, const char* name, const std::string& default_value) {
    schema_ += (schema_.empty() ? "" : ", ") + type + " " + name;
    if (!short_schema_.empty()) schema_ += "=" + default_value;
  }

  // The type in which a field lies on the stack.
  template <class T>
  using Boxed = std::conditional_t<std::is_same_v<T, Tensor>, TorchTensor,
                                   std::conditional_t<std::is_enum_v<T>, int64_t, T>>;
  template <class T>
  void take(const char* name, T& field) {
    if (next_ == end_) return;
    field = static_cast<T>(unbox(name, torch::stable::detail::to<Boxed<T>>(*next_++)));
  }
  template <class T>
  void take(const char* name, std::optional<T>& field) {
    if (next_ == end_) return;
    auto value = torch::stable::detail::to<std::optional<Boxed<T>>>(*next_++);
    if (value) field = static_cast<T>(unbox(name, std::move(*value)));
  }
  static auto unbox(const char* /*name*/, auto number) { return number; }
  Tensor unbox(const char* name, TorchTensor tensor) {
    return view_of(kept_alive_.emplace_back(std::move(tensor)), name, complaint_);
  }

  StableIValue* next_ = nullptr;
  StableIValue* end_ = nullptr;
  std::vector<TorchTensor> kept_alive_;
  std::string complaint_;
  std::string schema_;
  std::string short_schema_;
  char next_alias_ = 'a';
};

template <class Arguments>
Arguments arguments_of(void (*body)(Call&, const Arguments&));

template <auto kBody>
void boxed(StableIValue* stack, uint64_t values, uint64_t /*results*/) {
  try {
    Binder binder(stack, values);
    decltype(arguments_of(kBody)) arguments;
    arguments.bind(binder);
    binder.check();
    Call call(stack);
    kBody(call, arguments);
    call.finish();
  } catch (const std::invalid_argument& error) {
    // Newer versions of PyTorch drop an exception's type, so the package goes by this prefix.
    throw std::runtime_error(std::string("invalid argument: ") + error.what());
  } catch (const std::bad_alloc&) {
    throw std::runtime_error(kNoCpuMemory);
  }
}

// Registers an operator for CPU and CUDA tensors, for as long as it lives. One that reads no values
// may take meta tensors too.
class Registration {
 public:
  Registration(const std::string& name, const Binder& binder, const std::string& results,
               auto* kernel, bool takes_meta) {
    const auto add = [&](const std::string& overload, const std::string& arguments) {
      schema_.def((overload + "(" + arguments + ") -> " + results).c_str());
      cpu_.impl(overload.c_str(), kernel);
      cuda_.impl(overload.c_str(), kernel);
      if (takes_meta) meta_.impl(overload.c_str(), kernel);
    };
    add(name, binder.schema());
    if (!binder.short_schema().empty()) add(name + ".short", binder.short_schema());
  }

 private:
  using Library = torch::stable::detail::StableLibrary;
  Library schema_{Library::Kind::FRAGMENT, "softfuse", nullptr, __FILE__, __LINE__};
  Library cpu_{Library::Kind::IMPL, "softfuse", "CPU", __FILE__, __LINE__};
  Library cuda_{Library::Kind::IMPL, "softfuse", "CUDA", __FILE__, __LINE__};
  Library meta_{Library::Kind::IMPL, "softfuse", "Meta", __FILE__, __LINE__};
};

template <auto kBody>
Registration define(const std::string& name, const std::string& results, bool takes_meta = false) {
  Binder binder;
  decltype(arguments_of(kBody))().bind(binder);
  return {name, binder, results, boxed<kBody>, takes_meta};
}

void describe(Call& call, const auto& arguments) { call.give(explain(arguments)); }

template <class Arguments>
Registration define_explain(const std::string& name) {
  return define<describe<Arguments>>(
      "explain_" + name, "(str backend, str kernel, int workspace_bytes, str reason)", true);
}

}  // namespace softfuse::binding
